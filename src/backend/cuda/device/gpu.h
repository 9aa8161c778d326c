#pragma once

// The primitives on a GPU, and the kernels' entry points. Only NVRTC compiles this file.

#include "backend/cuda/device/primitives.h"
#include "backend/cuda/fused_list.h"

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

uint32_t shared_address(const Words* words) { return __cvta_generic_to_shared(words); }

void start_copy(Words* to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0)
               : "memory");
}

void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int batches>
void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(batches) : "memory");
}

Words load_squares(const Words* row) {
  Words to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.words[0]), "=r"(to.words[1]), "=r"(to.words[2]), "=r"(to.words[3])
               : "r"(shared_address(row))
               : "memory");
  return to;
}

Words load_squares_transposed(const Words* row) {
  Words to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.words[0]), "=r"(to.words[1]), "=r"(to.words[2]), "=r"(to.words[3])
               : "r"(shared_address(row))
               : "memory");
  return to;
}

void multiply_add(ProductSums& sums, const Words& a, uint32_t b_left, uint32_t b_right) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.values[0]), "+f"(sums.values[1]), "+f"(sums.values[2]), "+f"(sums.values[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b_left),
        "r"(b_right));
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

// The blocks that must fit a multiprocessor at once, which limits their registers. 0 leaves that to
// the compiler. With two, one block of a matmul multiplies while the other is at its barrier.
template <typename Kernel>
constexpr int resident_blocks = 0;
template <typename Tile, typename Factor, bool transposed>
constexpr int resident_blocks<GroupedGemm<Tile, Factor, transposed>> = 2;
template <typename Tile>
constexpr int resident_blocks<AddGroupedProducts<Tile>> = 2;
template <>
constexpr int resident_blocks<DeltaRuleScan> = 2;
template <>
constexpr int resident_blocks<Convolve> = 2;

#define LONGTUNE_ENTRY(Kernel)                                                         \
  extern "C" __global__ void __launch_bounds__(block_threads, resident_blocks<Kernel>) \
      longtune_##Kernel(Kernel call) {                                                 \
    compute(call);                                                                     \
  }
LONGTUNE_EACH_FUSED_KERNEL(LONGTUNE_ENTRY)

}  // namespace longtune::cuda::fused
