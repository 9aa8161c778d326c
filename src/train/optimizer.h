#pragma once

#include <array>
#include <deque>
#include <optional>

#include "model/model_weights.h"
#include "train/bank_optimizer.h"
#include "train/job.h"

namespace longtune {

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
