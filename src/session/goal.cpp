#include "session/goal.h"

namespace longtune {
namespace {

class NextTokenGoal final : public Goal {
 public:
  explicit NextTokenGoal(Trainer& trainer) : trainer_(trainer) {}

  Scores measure(const StepBatch& batch, std::optional<int64_t> step) override {
    return {
        run_batch(trainer_, batch, step), {}, static_cast<double>(trained_tokens(batch.samples))};
  }

 private:
  Trainer& trainer_;
};

}  // namespace

StepResult run_batch(Trainer& trainer, const StepBatch& batch, std::optional<int64_t> step,
                     const SampleLoss& loss) {
  return step ? trainer.compute_gradients(batch.samples, *step, loss)
              : StepResult{trainer.evaluate(batch.samples, loss)};
}

std::unique_ptr<Goal> next_token_goal(const RunParts& parts) {
  return std::make_unique<NextTokenGoal>(parts.trainer);
}

}  // namespace longtune
