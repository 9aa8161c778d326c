#include "batch/order.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/random.h"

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

Order::Order(std::vector<Span> groups, int64_t batch_size, std::optional<uint64_t> seed,
             int64_t least, int64_t repeats)
    : groups_(std::move(groups)), batch_size_(batch_size), repeats_(repeats), seed_(seed) {
  for (const Span group : groups_) {
    const int64_t rest = group.size() % batch_size;
    first_batches_.push_back(first_batches_.back() + group.size() / batch_size +
                             (rest < least ? 0 : 1));
    left_out_ += rest < least ? rest : 0;
  }
}

void Order::begin_epoch() {
  const uint64_t key = derive(derive(seed_.value_or(0), "order"), static_cast<uint64_t>(epoch_));
  unit_order_.clear();
  for (const Span group : groups_) {
    const uint64_t own = groups_.size() == 1 ? key : derive(key, group.begin);
    for (const int64_t unit : seed_ ? shuffled(group.size(), own) : in_order(group.size())) {
      unit_order_.push_back(group.begin + unit);
    }
  }
  if (seed_ && groups_.size() > 1)
    batch_order_ = shuffled(first_batches_.back(), derive(key, "batches"));
}

std::span<const int64_t> Order::units_of(int64_t step) {
  const int64_t epoch = (step - 1) / steps_per_epoch();
  if (std::exchange(epoch_, epoch) != epoch) begin_epoch();
  const int64_t turn = (step - 1) % steps_per_epoch() / repeats_;
  const int64_t batch = batch_order_.empty() ? turn : batch_order_[turn];
  const auto first = std::ranges::upper_bound(first_batches_, batch) - 1;
  const Span units = groups_[first - first_batches_.begin()].part(batch - *first, batch_size_);
  return {unit_order_.data() + units.begin, static_cast<size_t>(units.size())};
}

}  // namespace longtune
