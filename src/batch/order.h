#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace longtune {

std::vector<int64_t> in_order(int64_t count);
std::vector<int64_t> shuffled(int64_t count, uint64_t key);

// Which units of a data set make each step. It depends on the seed and the step alone, so a resumed
// run goes on where the first one stopped.
class Order {
 public:
  // Without a seed, every epoch has the data's own order.
  Order(int64_t units, int64_t batch_size, std::optional<uint64_t> seed)
      : units_(units), batch_size_(batch_size), seed_(seed) {}

  // An epoch's short last batch is a step.
  int64_t steps_per_epoch() const;
  // Steps count from 1. Valid until the next call.
  std::span<const int64_t> units_of(int64_t step);

 private:
  int64_t units_;
  int64_t batch_size_;
  std::optional<uint64_t> seed_;
  int64_t epoch_ = -1;
  std::vector<int64_t> epoch_order_;
};

}  // namespace longtune
