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

// Calls visit(0) to visit(count - 1). It is no loop, so the arrays that it indexes stay in
// registers.
template <int count, typename Visit>
void unrolled(Visit visit) {
  if constexpr (count > 0) {
    unrolled<count - 1>(visit);
    visit(count - 1);
  }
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

inline Pack operator+(float term, const Pack& a) {
  return pack_of([&](int i) { return term + a[i]; });
}

inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

inline Pack sigmoid(const Pack& x) {
  return pack_of([&](int i) { return sigmoid(x[i]); });
}

inline float capped(float value, Cap cap) {
  return cap.limit == 0 ? value : cap.limit * tanhf(value * cap.inverse);
}

inline Pack capped(const Pack& a, Cap cap) {
  return pack_of([&](int i) { return capped(a[i], cap); });
}

// A gradient of capped values, taken back through the cap. Values beyond the cap pass none.
inline Pack before_cap(const Pack& gradient, const Pack& values, Cap cap) {
  if (cap.limit == 0) return gradient;
  const Pack ratio = cap.inverse * values;
  return pack_of([&](int i) { return gradient[i] * fmaxf(1 - ratio[i] * ratio[i], 0); });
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
