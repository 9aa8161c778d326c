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
  BankOptimizer(Device& device, WeightBank& bank, OptimizerKind optimizer,
                const Group& tensor_ranks, const Homes& homes);

  WeightBank& bank() const { return bank_; }
  // By their names in torch.optim. Those that the optimizer does not keep are empty.
  std::array<std::pair<std::string_view, Store*>, 2> moments() {
    return {{{"exp_avg", &mean_}, {"exp_avg_sq", &square_}}};
  }

  // These two leave out the stages that the host updates, because their state is offloaded.
  void clear_moments_on_device();
  void apply_on_device(const OptimizerStep& update);
  // These two do nothing for any other stage. The update is added to the device's backlog.
  void clear_moments_on_host(int64_t stage, HostStep& host);
  void apply_on_host(int64_t stage, HostStep& host, const OptimizerStep& update);

  // At least one backward pass must follow.
  void clear_gradients();
  // Sums the gradients of weights that are not split over the tensor-parallel ranks. Adds the
  // squares of all gradients to `total`, counting each on only one rank.
  void complete_gradients(Tensor total);

 private:
  struct Chunk {
    Span values;  // within a stage
    bool decays;
    bool split;

    OptimizerStep own(OptimizerStep update) const {
      if (!decays) update.decay = 0;
      return update;
    }
  };

  std::vector<Chunk> chunks_of(int64_t stage) const;
  bool is_offloaded(Home home, int64_t stage) const {
    return home != Home::device && !bank_.is_resident(stage);
  }
  bool is_on_host(int64_t stage) const { return is_offloaded(homes_.optimizer, stage); }
  // Offloaded gradients that no other rank adds to are summed in the backward pass, so that they
  // need not come back to the device. Both ways give the same bits.
  bool is_summed_early(int64_t stage) const;
  void sum_early(int64_t stage, Tensor gradients);
  Tensor sum_of(int64_t stage) const { return stage_sums_.slice({stage, stage + 1}); }
  // This rank's shard of a stage, in a store. Empty if the store is.
  Tensor shard_in(Store& store, int64_t stage) const;
  TrainedValues state_of(int64_t stage);
  // Calls `body(stage, piece, chunk)` for each chunk of each stage.
  template <typename Body>
  void each_chunk(Body body);

  Device& device_;
  WeightBank& bank_;
  Group tensor_ranks_;
  Homes homes_;
  Store mean_;
  Store square_;
  Tensor stage_sums_;                             // [stages, 1]: of the squared gradients
  std::map<int64_t, std::vector<Chunk>> chunks_;  // for each kind of stage
};

inline constexpr std::array<std::string_view, 4> optimizer_names{"adamw_torch", "rmsprop", "sgd",
                                                                 "adamw_8bit"};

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

  // These three do for all banks what BankOptimizer does for one.
  void clear_moments();
  void clear_gradients();
  void complete_gradients(Tensor total);
  // Call this once the host has read the gradients' norm. The host's part of the update goes on in
  // the device's backlog, stage by stage, while the next forward pass uses those that are done.
  void apply(const OptimizerStep& update);

 private:
  // Calls `body(optimizer, stage)` for every stage, in the order of a forward pass.
  template <typename Body>
  void each_stage(Body body);

  ModelWeights& weights_;
  std::optional<HostStep> host_step_;  // if any of the state is offloaded
  std::deque<BankOptimizer> banks_;
};

}  // namespace longtune
