#pragma once

// The primitives on a GPU, and the kernels' entry points. Only NVRTC compiles this file.

#include "backend/cuda/device/arguments.h"
#include "backend/cuda/device/primitives.h"

namespace longtune::cuda::fused {

int thread_index() { return threadIdx.x; }
int64_t block_index() { return blockIdx.x; }
int64_t block_count() { return gridDim.x; }

void barrier() { __syncthreads(); }

float shuffle(float value, int distance) { return __shfl_xor_sync(0xFFFFFFFFU, value, distance); }

template <typename T>
T& shared() {
  __shared__ T object;
  return object;
}

void store_words(Words* to, const Words& from) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(from.words[0]), "r"(from.words[1]), "r"(from.words[2]), "r"(from.words[3])
               : "memory");
}

void add_atomically(float& sum, float value) { atomicAdd(&sum, value); }

float float_of(uint32_t bits) { return __uint_as_float(bits); }
uint32_t bits_of(float value) { return __float_as_uint(value); }

float widen_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

uint32_t bfloat16_pair(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

#define LONGTUNE_ENTRY(Kernel)                                                                 \
  extern "C" __global__ void __launch_bounds__(block_threads) longtune_##Kernel(Kernel call) { \
    compute(call);                                                                             \
  }
LONGTUNE_EACH_FUSED_KERNEL(LONGTUNE_ENTRY)

}  // namespace longtune::cuda::fused
