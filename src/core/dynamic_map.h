// The two "dynamic maps" of bitsandbytes: the values that a byte stands for, as fractions of its
// block's largest magnitude. Each decade from 1e-7 to 1 is cut into equal parts, twice as many as
// the decade below, and the parts' midpoints are the entries. Zero and one are entries too.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

namespace longtune {

using DynamicMap = std::array<float, 256>;  // ascending

// Every operation rounds as it does in bitsandbytes' create_dynamic_map, so the bits are the same.
constexpr DynamicMap make_dynamic_map(bool with_negatives) {
  DynamicMap map{0.0F, 1.0F};
  size_t filled = 2;
  int parts = with_negatives ? 1 : 2;
  for (const float decade : {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F}) {
    // torch.linspace counts from the nearer end, with one rounding for the product and the sum.
    const double step = (1.0F - 0.1F) / static_cast<float>(parts);
    const auto edge = [&](int i) {
      return static_cast<float>(i < (parts + 1) / 2 ? 0.1F + step * i : 1 - step * (parts - i));
    };
    for (int i = 0; i < parts; ++i) {
      const float entry = decade * ((edge(i) + edge(i + 1)) / 2);
      map[filled++] = entry;
      if (with_negatives) map[filled++] = -entry;
    }
    parts *= 2;
  }
  std::sort(map.begin(), map.end());
  return map;
}

// From -0.993 to 1. Entry 127 is zero.
inline const DynamicMap& signed_dynamic_map() {
  static constexpr DynamicMap map = make_dynamic_map(true);
  return map;
}

// From 0 to 1.
inline const DynamicMap& unsigned_dynamic_map() {
  static constexpr DynamicMap map = make_dynamic_map(false);
  return map;
}

}  // namespace longtune
