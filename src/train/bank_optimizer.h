#pragma once

#include <array>
#include <map>
#include <vector>

#include "model/weight_bank.h"
#include "train/host_step.h"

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

}  // namespace longtune
