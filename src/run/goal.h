#pragma once

#include "objective/metrics.h"
#include "run/output_folder.h"
#include "run/run_data.h"
#include "train/trainer.h"

namespace longtune {

// What a training run works with.
struct RunParts {
  const Options& options;
  Front& front;
  const ModelSource& source;
  const StoredModel& started;  // from these files
  const RunData& data;
  OutputFolder& output;
  Trainer& trainer;
};

// Some units of the training or the evaluation data.
struct StepBatch {
  Front::Split split;
  std::span<const int64_t> units;
  std::vector<Sample> samples;
};

struct Scores {
  StepResult result;
  Metrics metrics;
  double weight = 0;  // of the batch, in a mean over several
};

// What training minimises. All ranks make the same calls.
class Goal {
 public:
  virtual ~Goal() = default;

  // Before the first step, once the run has its folder.
  virtual void prepare() {}
  // With a step, the trainer is left with the gradients.
  virtual Scores measure(const StepBatch& batch, std::optional<int64_t> step) = 0;
  // Adds to a checkpoint what `prepare` will need of it. Only the leader is asked.
  virtual void save(const Path& /*checkpoint*/) const {}
};

// Has the trainer compute the loss, and with a step its gradients.
StepResult run_batch(Trainer& trainer, const StepBatch& batch, std::optional<int64_t> step,
                     const SampleLoss& loss = {});

std::unique_ptr<Goal> next_token_goal(const RunParts& parts);
std::unique_ptr<Goal> masked_goal(const RunParts& parts);
std::unique_ptr<Goal> contrast_goal(const RunParts& parts);

// `start` tells this run's data and starting model from others'.
std::unique_ptr<Goal> preference_goal(const RunParts& parts, int64_t batch_size, uint64_t start);

// Its reference's surprisals: in every checkpoint, and in the output folder until the run ends.
inline constexpr std::string_view reference_file = "reference.bin";

}  // namespace longtune
