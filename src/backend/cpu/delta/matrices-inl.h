#if defined(LONGTUNE_CPU_DELTA_MATRICES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGTUNE_CPU_DELTA_MATRICES_INL_H
#undef LONGTUNE_CPU_DELTA_MATRICES_INL_H
#else
#define LONGTUNE_CPU_DELTA_MATRICES_INL_H
#endif

#include "backend/cpu/vectors-inl.h"

// Arithmetic on the small float32 matrices of a Shelf. Unlike `multiply`, it needs no packing, so
// one result is at once a factor of the next. It works on whole vectors: what lies beyond a row's
// end may be anything, is overwritten, and reaches no value within a row.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {

// out = kept * out + a b. If `kept` is 0, out is not read. Only `a` may lie outside a Shelf.
void product(Tensor out, Factor a, Tensor b, float kept = 0);

// out += a b, where a's tensor is square and 0 above its diagonal.
void add_triangular_product(Tensor out, Factor a, Tensor b);

// Solves x = given + a y, y = factors x, where a's tensor is square and is read only below its
// diagonal. x holds `given` on entry. There is a factor for each row.
void substitute(Tensor x, Tensor y, Factor a, const float* factors);

// out = or += in, with each row times its factor.
void scale_each_row(Tensor out, Tensor in, const float* factors, Write write = Write::assign);

void negate(Tensor values);

// out += in.
void add_values(Tensor out, Tensor in);

// out = or += a * b, value by value.
void multiply_values(Tensor out, Tensor a, Tensor b, Write write = Write::assign);

// sums[i] += the dot product of row i of a and of b.
void add_row_dots(float* sums, Tensor a, Tensor b);

// This one takes any float32 tensor.
void clear(Tensor out);

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
