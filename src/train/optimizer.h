#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "model/model_weights.h"
#include "model/weight_bank.h"
#include "train/host_step.h"
#include "train/job.h"

namespace longtune {

// One moment is the mean of the squared gradients. A second is the mean of the gradients.
constexpr int moments_kept_by(OptimizerKind optimizer) {
  return optimizer == OptimizerKind::adamw ? 2 : optimizer == OptimizerKind::rmsprop ? 1 : 0;
}

// The moments of a rank's shards of one bank's trained weights, and all that is done to them once a
// step. The work goes chunk by chunk, in the same chunks wherever the stores live.
class BankOptimizer {
 public:
  // `host` is needed if the moments are offloaded.
  BankOptimizer(Device& device, WeightBank& bank, OptimizerKind optimizer,
                const Group& tensor_ranks, HostStep* host);

  WeightBank& bank() const { return bank_; }
  // By their names in torch.optim. Those that the optimizer does not keep are empty.
  std::array<std::pair<std::string_view, Store*>, 2> moments() {
    return {{{"exp_avg", &mean_}, {"exp_avg_sq", &square_}}};
  }

  void clear_moments();
  void clear_gradients();
  // Sums the gradients of weights that are not split over the tensor-parallel ranks. Adds the
  // squares of all gradients to `total`, counting each on only one rank.
  void complete_gradients(Tensor total);
  void apply(const OptimizerStep& update);

 private:
  struct Chunk {
    Span values;  // within a stage
    bool decays;
    bool split;
    bool on_host;
  };

  std::vector<Chunk> chunks_of(int64_t stage) const;
  // Calls `body(piece, chunk)` for each chunk of each stage.
  template <typename Body>
  void each_chunk(Body body);

  void apply_on_device(Piece piece, const OptimizerStep& update);
  void apply_on_host(Span rows, const OptimizerStep& update);

  Device& device_;
  WeightBank& bank_;
  Group tensor_ranks_;
  HostStep* host_;
  Store mean_;
  Store square_;
  std::map<int64_t, std::vector<Chunk>> chunks_;  // for each kind of stage
};

inline constexpr std::array<std::string_view, 3> optimizer_names{"adamw_torch", "rmsprop", "sgd"};

// What training keeps from step to step beside the weights: master weights and moments, for all
// banks of one rank. The gradients last only for a step, and belong to the trainer.
class Optimizer {
 public:
  Optimizer(ModelWeights& weights, const Job& job, const Layout& layout);
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  ~Optimizer();

  ModelWeights& weights() const { return weights_; }
  std::deque<BankOptimizer>& banks() { return banks_; }

  // Each does for all banks what BankOptimizer does for one.
  void clear_moments();
  void clear_gradients();
  void complete_gradients(Tensor total);
  void apply(const OptimizerStep& update);

 private:
  ModelWeights& weights_;
  std::optional<HostStep> host_step_;  // if the state is offloaded
  std::deque<BankOptimizer> banks_;
};

}  // namespace longtune
