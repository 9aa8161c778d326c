#if defined(LONGTUNE_CPU_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGTUNE_CPU_BLOCKS_INL_H
#undef LONGTUNE_CPU_BLOCKS_INL_H
#else
#define LONGTUNE_CPU_BLOCKS_INL_H
#endif

#include "backend/cpu/vectors-inl.h"

// What one thread does with blocks of matrices that fit its caches. GEMM and attention are both
// built from these.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {

// A product is summed in registers, one patch of `patch_rows` x `panel_width` at a time. The patch
// takes three quarters of the vector registers.
inline constexpr int64_t patch_rows = 6;
inline constexpr int64_t panel_vectors = HWY_ARCH_ARM_A64 || HWY_TARGET == HWY_AVX3 ? 4 : 2;
inline constexpr int64_t panel_width = panel_vectors * lanes;

// out = in, where out is float32 or bfloat16.
void copy(Tensor out, Tensor in);

// out = the transpose of in, where out is float32.
void transpose(Tensor out, Tensor in);

// A copy of `in` as float32, at the start of `buffer`.
Tensor stage(Tensor buffer, Factor in);

// The right factor of a product, cut into panels of `panel_width` columns. Each panel is contiguous
// float32, and the last is padded with zeros.
struct Panels {
  Tensor stacked;  // [panels * depth, panel_width]
  int64_t depth = 0;

  Tensor panel(int64_t index) const { return stacked.slice({index * depth, (index + 1) * depth}); }
};

// `in` as panels, at the start of `buffer`.
Panels pack(Tensor buffer, Factor in);

// out = or += scale * a b, all float32. Each value's terms are summed in order.
void multiply(Tensor out, Factor a, Panels b, Write write, float scale = 1);

// out = a b^T, where out and a are float32. It reads b once and where it lies, which beats packing
// when a has few rows. A value does not depend on the other rows of a.
void dot_rows(Tensor out, Tensor a, Tensor b);

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
