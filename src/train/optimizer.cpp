#include "train/optimizer.h"

namespace longtune {

Optimizer::Optimizer(ModelWeights& weights, const Job& job, const Layout& layout)
    : weights_(weights) {
  Device& device = weights.device();
  if (layout.homes.optimizer != Home::device) {
    int64_t largest = 0;
    for (WeightBank* bank : weights.banks()) {
      largest = std::max(largest, bank->trained_sharding().longest_shard());
    }
    host_step_.emplace(device, job.precision, std::min(largest, chunk_values), job.host_threads);
  }
  const Groups groups{layout.mesh, device.network().rank().index};
  for (WeightBank* bank : weights.banks()) {
    bank->take_masters();
    banks_.emplace_back(device, *bank, job.optimizer, groups.tensor,
                        host_step_ ? &*host_step_ : nullptr);
  }
}

Optimizer::~Optimizer() {
  for (BankOptimizer& optimizer : banks_) optimizer.bank().drop_masters();
}

void Optimizer::clear_moments() {
  for (BankOptimizer& bank : banks_) bank.clear_moments();
}

void Optimizer::clear_gradients() {
  for (BankOptimizer& bank : banks_) bank.clear_gradients();
}

void Optimizer::complete_gradients(Tensor total) {
  for (BankOptimizer& bank : banks_) bank.complete_gradients(total);
}

void Optimizer::apply(const OptimizerStep& update) {
  for (BankOptimizer& bank : banks_) bank.apply(update);
}

}  // namespace longtune
