#pragma once

// Arithmetic on the values that a thread holds in its registers.

#include "backend/cuda/device/arguments.h"

namespace longtune::cuda::fused {

struct Pack {
  float values[pack_size];

  float operator[](int index) const { return values[index]; }
};

// Written out, since an array stays in registers only while all its indices are constants.
template <typename Value>
Pack pack_of(Value value) {
  return {{value(0), value(1), value(2), value(3), value(4), value(5), value(6), value(7)}};
}

inline Pack operator+(const Pack& a, const Pack& b) {
  return pack_of([&](int i) { return a[i] + b[i]; });
}

inline Pack operator-(const Pack& a, const Pack& b) {
  return pack_of([&](int i) { return a[i] - b[i]; });
}

inline Pack operator*(const Pack& a, const Pack& b) {
  return pack_of([&](int i) { return a[i] * b[i]; });
}

inline Pack operator*(float factor, const Pack& a) {
  return pack_of([&](int i) { return factor * a[i]; });
}

struct Plus {
  float operator()(float a, float b) const { return a + b; }
};

// Ignores NaN.
struct Larger {
  float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <typename Combine>
float fold(const Pack& a, Combine combine) {
  return combine(combine(combine(a[0], a[1]), combine(a[2], a[3])),
                 combine(combine(a[4], a[5]), combine(a[6], a[7])));
}

inline float sum(const Pack& a) { return fold(a, Plus{}); }

}  // namespace longtune::cuda::fused
