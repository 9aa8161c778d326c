#pragma once

#include <cstdint>

namespace longtune {

// The largest number up to `most` for which a condition holds. It must hold for `least`, and once
// it has failed it must fail for all larger numbers.
template <typename Condition>
int64_t last_that(int64_t least, int64_t most, Condition holds) {
  const auto advance = [&](int64_t stride) {
    const bool further = least + stride <= most && holds(least + stride);
    if (further) least += stride;
    return further;
  };
  int64_t stride = 1;
  while (advance(stride)) stride *= 2;
  for (stride /= 2; stride > 0; stride /= 2) advance(stride);
  return least;
}

}  // namespace longtune
