#include "batch/order.h"

#include <numeric>

#include "core/random.h"
#include "core/span.h"

namespace longtune {

std::vector<int64_t> in_order(int64_t count) {
  std::vector<int64_t> order(static_cast<size_t>(count));
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Not std::shuffle, whose result differs between standard libraries.
std::vector<int64_t> shuffled(int64_t count, uint64_t key) {
  std::vector<int64_t> order = in_order(count);
  for (size_t last = 1; last < order.size(); ++last) {
    std::swap(order[last], order[derive(key, last) % (last + 1)]);
  }
  return order;
}

int64_t Order::steps_per_epoch() const { return divide_up(units_, batch_size_); }

std::span<const int64_t> Order::units_of(int64_t step) {
  const int64_t epoch = (step - 1) / steps_per_epoch();
  if (epoch != epoch_) {
    epoch_ = epoch;
    epoch_order_ =
        seed_ ? shuffled(units_, derive(derive(*seed_, "order"), static_cast<uint64_t>(epoch)))
              : in_order(units_);
  }
  const Span batch = Span{0, units_}.part((step - 1) % steps_per_epoch(), batch_size_);
  return {epoch_order_.data() + batch.begin, static_cast<size_t>(batch.size())};
}

}  // namespace longtune
