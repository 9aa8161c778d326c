#pragma once

#include "generate/model_runner.h"
#include "inputs/run_data.h"
#include "objective/metrics.h"
#include "outputs/output_folder.h"

namespace longtune {

// What a training run works with.
struct RunParts {
  const Settings& settings;
  const Services& services;
  const ModelSource& source;
  const StoredModel& started;  // from these files
  const RunData& data;
  OutputFolder& output;
  ModelRunner& runner;
};

// Some units of the training or the evaluation data.
struct StepBatch {
  DataSplit split;
  std::span<const int64_t> units;
  std::vector<Sample> samples;
};

struct Scores {
  StepResult result;
  Metrics metrics;
  double weight = 0;  // of the batch, in a mean over several
};

// What training minimises. All ranks make the same calls.
class Objective {
 public:
  virtual ~Objective() = default;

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

std::unique_ptr<Objective> next_token_objective(const RunParts& parts);
std::unique_ptr<Objective> masked_objective(const RunParts& parts);
std::unique_ptr<Objective> contrast_objective(const RunParts& parts);

struct ReferenceStart {
  // Each tells this run's data and starting model from others'.
  uint64_t key = 0;
  uint64_t first_release_key = 0;
  std::vector<double> surprisals = {};  // if any, in place of the checkpoint's
};
std::unique_ptr<Objective> preference_objective(const RunParts& parts, int64_t batch_size,
                                                ReferenceStart start);
// The surprisals of all pairs, under the weights that the trainer has. It writes nothing.
std::vector<double> reference_surprisals(const RunParts& parts, int64_t batch_size);

// Its reference's surprisals: in every checkpoint, and in the output folder until the run ends.
inline constexpr std::string_view reference_file = "reference.bin";
// Beside the output folder's own, the template date of their tokens.
inline constexpr std::string_view reference_date_file = ".reference-date";

}  // namespace longtune
