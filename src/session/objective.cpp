#include "session/objective.h"

namespace longtune {
namespace {

class NextTokenObjective final : public Objective {
 public:
  explicit NextTokenObjective(Trainer& trainer) : trainer_(trainer) {}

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

std::unique_ptr<Objective> next_token_objective(const RunParts& parts) {
  return std::make_unique<NextTokenObjective>(parts.runner.trainer());
}

}  // namespace longtune
