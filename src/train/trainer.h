#pragma once

#include <deque>
#include <functional>
#include <span>

#include "model/decoder.h"
#include "parallel/host_collectives.h"
#include "train/job.h"
#include "train/optimizer.h"
#include "train/step_sequences.h"

namespace longtune {

struct StepResult {
  double loss = 0;
  double gradient_norm = 0;
};

// One rank's part in the training step. All ranks make the same calls, with the same samples. It
// takes all its lasting memory when it is made, and planning runs it as it is on a device that only
// counts.
class Trainer {
 public:
  Trainer(ModelWeights& weights, const Job& job, const Layout& layout);

  Device& device() const { return device_; }
  HostCollectives collectives() const { return HostCollectives{device_.network()}; }
  const Groups& groups() const { return groups_; }
  ModelWeights& weights() const { return decoder_.weights(); }
  std::deque<Optimizer>& optimizers() { return optimizers_; }

  // Called often, and equally often on every rank. If it throws on all of them, the step is
  // abandoned and the weights are as before.
  void let_stop(std::function<void()> hook) { may_stop_ = std::move(hook); }

  // Replaces the gradients by those of the samples' loss: their trained tokens' mean cross-entropy,
  // or for a job with summaries `loss`. `step` keys dropout. The host waits to read the result, and
  // for summaries.
  StepResult compute_gradients(std::span<const Sample> samples, int64_t step,
                               const SampleLoss& loss = {});
  void apply(const OptimizerStep& update);
  // The loss alone, without dropout. It is all that a job which does not learn may ask for.
  double evaluate(std::span<const Sample> samples, const SampleLoss& loss = {});

 private:
  // Returns whether each row holds all that its samples' loss needs.
  bool cut_into_rows(std::span<const Sample> samples);
  // Returns the part of the loss that the host has computed.
  double run_rows(std::span<const Sample> samples, Direction direction,
                  std::optional<uint64_t> dropout_key, const SampleLoss& loss);
  void score(const Pass& pass, Direction direction);
  StepResult read_totals();
  Tensor loss_total() const { return totals_.slice_columns({0, 1}); }
  Tensor squares_total() const { return totals_.slice_columns({1, 2}); }

  Device& device_;
  Job job_;
  Layout layout_;
  Groups groups_;
  const Architecture& model_;  // this rank's partition
  Decoder decoder_;
  std::optional<HostStep> host_step_;
  std::deque<Optimizer> optimizers_;  // one for each bank
  StepSequences rows_;
  Summaries summaries_;
  Tensor totals_;
  std::function<void()> may_stop_;
};

}  // namespace longtune
