#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/span.h"

namespace longtune {

std::vector<int64_t> in_order(int64_t count);
std::vector<int64_t> shuffled(int64_t count, uint64_t key);

// Which units of a data set make each step. It depends on the seed and the step alone, so a resumed
// run goes on where the first one stopped.
class Order {
 public:
  // Without a seed, nothing is shuffled. A batch comes from one of the `groups` of units. A group's
  // short last batch is a step only if it has `least` units or more. Each batch is that of
  // `repeats` steps in a row.
  Order(std::vector<Span> groups, int64_t batch_size, std::optional<uint64_t> seed,
        int64_t least = 1, int64_t repeats = 1);

  int64_t steps_per_epoch() const { return first_batches_.back() * repeats_; }
  // How many units of each epoch are in no batch.
  int64_t units_left_out() const { return left_out_; }
  // Steps count from 1. Valid until the next call.
  std::span<const int64_t> units_of(int64_t step);

 private:
  void begin_epoch();

  std::vector<Span> groups_;
  int64_t batch_size_;
  int64_t repeats_;
  std::optional<uint64_t> seed_;
  std::vector<int64_t> first_batches_{0};  // of each group, and then the end
  int64_t left_out_ = 0;
  int64_t epoch_ = -1;
  std::vector<int64_t> unit_order_;   // within each group
  std::vector<int64_t> batch_order_;  // empty if they are not shuffled
};

}  // namespace longtune
