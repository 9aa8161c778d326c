#pragma once

#include <deque>
#include <functional>
#include <span>

#include "model/decoder.h"
#include "parallel/team.h"
#include "train/optimizer.h"

namespace longtune {

// What is trained, and how. With a layout, this fixes all memory.
struct Job {
  const Architecture& model;
  Precision precision;
  Rule rule = Rule::adamw;
  uint64_t seed = 0;
  int64_t step_tokens = 0;  // the most that any step holds
  int host_threads = 1;     // for an optimizer on the host
};

struct StepResult {
  double loss = 0;  // the mean over the step's trained tokens
  double gradient_norm = 0;
};

// One rank's part in the training step. All ranks make the same calls, with the same samples. It
// takes all its lasting memory when it is made, and planning runs it as it is on a device that only
// counts.
class Trainer {
 public:
  Trainer(Device& device, const Job& job, const Layout& layout);

  Device& device() const { return device_; }
  Team team() const { return Team{device_.network()}; }
  const Groups& groups() const { return groups_; }
  std::deque<Optimizer>& optimizers() { return optimizers_; }

  // Called often, and equally often on every rank. If it throws on all of them, the step is
  // abandoned and the weights are as before.
  void let_stop(std::function<void()> hook) { may_stop_ = std::move(hook); }

  // Replaces the gradients by those of the samples' mean loss. `step` keys dropout. The host waits
  // once, at the end, to read the result.
  StepResult compute_gradients(std::span<const Sample> samples, int64_t step);
  void apply(const Update& update);
  // The mean loss, without dropout.
  double evaluate(std::span<const Sample> samples);

 private:
  void run_rows(std::span<const Sample> samples, Direction direction,
                std::optional<uint64_t> dropout_key);
  std::vector<int64_t> write_tokens(const TokenWriter& writer, const Row& row, Span place);
  Tiled place_tokens(Span place);
  StepResult read_totals();
  Tensor loss_total() const { return totals_.slice_columns({0, 1}); }
  Tensor squares_total() const { return totals_.slice_columns({1, 2}); }

  Device& device_;
  Job job_;
  Layout layout_;
  Groups groups_;
  Architecture model_;  // this rank's share
  Decoder decoder_;
  std::optional<HostStep> host_step_;
  std::deque<Optimizer> optimizers_;  // one for each bank
  Store step_table_;  // all rows' tokens on the host, so that no row waits for the one before
  Store row_table_;   // the current row's on the device, unless the working set lives elsewhere
  Tensor totals_;
  std::function<void()> may_stop_;
};

int64_t trained_tokens(std::span<const Sample> samples);

}  // namespace longtune
