#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace longtune {

// The largest relative error of rounding to nearest in a type.
constexpr double unit_roundoff(DType dtype) {
  if (dtype == DType::bfloat16) return 0x1p-8;
  if (dtype == DType::float16) return 0x1p-11;
  return dtype == DType::float32 ? 0x1p-24 : 0x1p-53;
}

// The float32 arithmetic behind a value: a sum of `terms`, whose partial sums are about as large as
// `magnitude` even where they cancel in the end.
struct Sum {
  int64_t terms = 1;
  double magnitude = 1;
  int narrow_roundings = 0;  // to bfloat16, on the way
};

// A few operations on values of about 1.
inline constexpr Sum formula{};

// No arithmetic: the value is the reference's, rounded to nearest even.
inline constexpr Sum exact{.terms = 0};

// For a real GPU. A false alarm would stop a sound card, and a fault is rarely small. So these
// allow for sums in any order, and for the rounding of tensor cores.
inline constexpr Sum in_any_order{4096, 16};
inline constexpr Sum through_bfloat16{4096, 1, 2};

// Terms of about 1 with random signs.
inline Sum random_walk(int64_t terms) { return {terms, std::sqrt(terms)}; }

// How far a value of type `dtype` may be from the true one. Each addition rounds a partial sum, and
// those errors add up like a random walk. Making a term and storing the result round too.
inline double tolerance(double expected, DType dtype, Sum sum) {
  constexpr double roundings_in_a_term = 32;  // covers a polynomial exponential and its argument
  const double roundings = roundings_in_a_term + 2 * std::sqrt(sum.terms);
  const double relative = roundings * unit_roundoff(DType::float32) +
                          sum.narrow_roundings * unit_roundoff(DType::bfloat16);
  return relative * (std::abs(expected) + sum.magnitude) +
         unit_roundoff(dtype) * std::abs(expected);
}

}  // namespace longtune
