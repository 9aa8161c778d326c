#pragma once

#include <algorithm>
#include <cstdint>

namespace longtune {

constexpr int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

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
  // Part number `index` of `count` near-equal parts, the larger first, in whole granules.
  Span share(int64_t index, int64_t count, int64_t granule = 1) const {
    const int64_t granules = divide_up(size(), granule);
    const auto start = [&](int64_t at) {
      return std::min(begin + granule * (at * (granules / count) + std::min(at, granules % count)),
                      end);
    };
    return {start(index), start(index + 1)};
  }
  bool holds(Span other) const { return begin <= other.begin && other.end <= end; }
  bool operator==(const Span&) const = default;
};

// A range in parts of at most `step`: `for (const Span part : Parts{range, step})`.
struct Parts {
  Span rest;
  int64_t step;

  Parts begin() const { return *this; }
  int64_t end() const { return rest.end; }
  bool operator!=(int64_t last) const { return rest.begin < last; }
  void operator++() { rest.begin += step; }
  Span operator*() const { return rest.part(0, step); }
};

}  // namespace longtune
