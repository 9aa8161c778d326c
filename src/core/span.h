#pragma once

#include <algorithm>
#include <cstdint>

namespace longtune {

// The half-open range [begin, end) of rows, tokens or elements.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Span shifted(int64_t by) const { return {begin + by, end + by}; }
  Span overlap(Span other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // Part number `index`, when the range is cut into parts of `step`. Empty past the end.
  Span part(int64_t index, int64_t step) const {
    return overlap({begin + index * step, begin + (index + 1) * step});
  }
  bool operator==(const Span&) const = default;
};

constexpr int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

}  // namespace longtune
