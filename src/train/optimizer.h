#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "model/model_weights.h"
#include "model/weight_bank.h"
#include "train/bank_moments.h"
#include "train/host_step.h"
#include "train/job.h"

namespace longtune {

// The moments of a rank's shards of one bank's trained weights, and all that is done to them once a
// step. The work goes chunk by chunk, in the same chunks wherever the stores live.
class BankOptimizer {
 public:
  BankOptimizer(ModelWeights& weights, WeightBank& bank, OptimizerKind optimizer,
                const Group& tensor_ranks, const Homes& homes);

  WeightBank& bank() const { return bank_; }
  BankMoments& moments() { return moments_; }

  // Comes before the update of any stage, wherever that is done. `maps` are the dynamic maps.
  void share_peaks(const OptimizerStep& update, Tensor maps) {
    moments_.share_peaks(update, maps, tensor_ranks_);
  }
  // These two leave out the stages that the host updates, because their state is offloaded.
  void clear_moments_on_device();
  void apply_on_device(const OptimizerStep& update, Tensor maps);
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
  };

  std::vector<Chunk> chunks_of(int64_t stage) const;
  std::map<int64_t, std::vector<Chunk>> find_chunks() const;
  StageMoments lay_out_moments(const Architecture& model, OptimizerKind optimizer,
                               int64_t stage) const;
  bool is_offloaded(Home home, int64_t stage) const {
    return home != Home::device && !bank_.is_resident(stage);
  }
  bool is_on_host(int64_t stage) const { return is_offloaded(homes_.optimizer, stage); }
  // Offloaded gradients that no other rank adds to are summed in the backward pass, so that they
  // need not come back to the device. Both ways give the same bits.
  bool is_summed_early(int64_t stage) const;
  void sum_early(int64_t stage, Tensor gradients);
  Tensor sum_of(int64_t stage) const { return stage_sums_.slice({stage, stage + 1}); }
  // Some of this rank's values of a stage, in one of the bank's stores.
  Tensor values_in(Store& store, int64_t stage, Span values) const;
  TrainedValues state_of(int64_t stage, const MomentChunk& chunk);
  // Calls `body(stage, piece, chunk)` for each of `chunks_in(stage)`, for each stage.
  template <typename ChunksIn, typename Body>
  void each_of(ChunksIn chunks_in, Body body);
  // The same for the chunks of the gradients, and for those of the moments.
  template <typename Body>
  void each_chunk(Body body);
  template <typename Body>
  void each_moment_chunk(Body body);

  Device& device_;
  WeightBank& bank_;
  Group tensor_ranks_;
  Homes homes_;
  std::map<int64_t, std::vector<Chunk>> chunks_;  // for each kind of stage
  BankMoments moments_;
  Tensor stage_sums_;  // [stages, 1]: of the squared gradients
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
  OptimizerKind kind() const { return kind_; }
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
  OptimizerKind kind_;
  Tensor maps_;                        // the dynamic maps, for adamw_8bit
  std::optional<HostStep> host_step_;  // if any of the state is offloaded
  std::deque<BankOptimizer> banks_;
};

}  // namespace longtune
