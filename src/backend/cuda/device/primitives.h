#pragma once

// All that the fused kernels ask of the machine, beside C's mathematics. gpu.h defines it for a
// GPU, and the tests for the host.

#ifdef __CUDACC_RTC__
using int32_t = int;
using int64_t = long long;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uintptr_t = unsigned long long;
#else
#include <cmath>
#include <cstdint>
#endif

namespace longtune::cuda::fused {

constexpr int warp_threads = 32;

int thread_index();  // within the block
int64_t block_index();
int64_t block_count();

// Every thread of the block must call it.
void barrier();

// The value of the thread whose index is this one's xor `distance`. Every thread of the warp must
// call it.
float shuffle(float value, int distance);

// The block's one object of this type. It starts as garbage.
template <typename T>
T& shared();

struct alignas(16) Words {
  uint32_t words[4];
};

// One access. An assignment would not stay so: NVRTC merges it with a scalar path beside it.
void store_words(Words* to, const Words& from);

void add_atomically(float& sum, float value);

float float_of(uint32_t bits);
uint32_t bits_of(float value);
float widen_float16(uint16_t bits);
// Rounds to nearest even. NaN stays NaN.
uint32_t bfloat16_pair(float low, float high);

}  // namespace longtune::cuda::fused
