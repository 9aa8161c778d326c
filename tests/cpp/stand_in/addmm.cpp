// addmm and baddbmm as cuBLAS runs them: sums in float32, which are rounded once.

#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <torch/library.h>

#include "stand_in/gpu.h"
#include "stand_in/operators.h"

namespace longtune::stand_in {
namespace {

// `side` is one of the last two dimensions.
bool runs_along(const at::Tensor& matrix, int64_t side) {
  const int64_t other = 2 * matrix.dim() - 3 - side;
  return matrix.stride(side) == 1 && matrix.stride(other) >= matrix.size(side);
}

// PyTorch clones any other, outside the reserve.
bool suits_cublas(const at::Tensor& matrix) {
  return matrix.is_non_overlapping_and_dense() || runs_along(matrix, 0) || runs_along(matrix, 1);
}

// cuBLAS counts in int.
bool fits_int(const at::Tensor& matrix) {
  return std::max({matrix.size(0), matrix.size(1), matrix.stride(0), matrix.stride(1)}) < INT32_MAX;
}

void check_product(const at::Tensor& out, const at::Tensor& addend, const at::Tensor& a,
                   const at::Tensor& b) {
  for (const at::Tensor& matrix : {out, addend, a, b}) {
    require(matrix.dim() == 2 && on_device(matrix), "addmm takes matrices on the device");
    require(suits_cublas(matrix) && fits_int(matrix), "addmm need not clone an operand");
  }
  require(a.scalar_type() == at::kBFloat16 && b.scalar_type() == at::kBFloat16,
          "addmm's factors are bfloat16");
  require(a.size(1) == b.size(0), "addmm's factors can be multiplied");
  require(out.size(0) == a.size(0) && out.size(1) == b.size(1),
          "addmm's output has the product's shape, or it would be resized");
  require(out.is_same(addend), "addmm's addend and output are one object, or it would be copied");
  for (const at::Tensor& factor : {a, b}) {
    const at::MemOverlapStatus overlap = at::get_overlap_status(out, factor);
    require(out.data_ptr() != factor.data_ptr() && overlap != at::MemOverlapStatus::Partial,
            "addmm's output lies apart from its factors");
  }
  require(at::globalContext().allowBF16ReductionCuBLAS() !=
              at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK,
          "cuBLAS may not sum in bfloat16");
}

at::Tensor& addmm_to_type(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                          at::ScalarType type, const at::Scalar& beta, const at::Scalar& alpha,
                          at::Tensor& out) {
  check_product(out, addend, a, b);
  require(out.scalar_type() == type && (type == at::kFloat || type == at::kBFloat16),
          "addmm's output has the type that is asked for, float32 or the factors'");
  const InsideKernel inside;
  at::Tensor sums = a.to(at::kFloat).mm(b.to(at::kFloat)).mul_(alpha);
  if (is_broken("gemm")) sums.mul_(broken_factor);
  if (beta.toDouble() != 0) sums.add_(addend, beta);  // Otherwise NaN there is ignored.
  return out.copy_(sums);
}

at::Tensor& addmm_to_same_type(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                               const at::Scalar& beta, const at::Scalar& alpha, at::Tensor& out) {
  if (!on_device(out)) return at::cpu::addmm_outf(addend, a, b, beta, alpha, out);
  return addmm_to_type(addend, a, b, a.scalar_type(), beta, alpha, out);
}

// Here PyTorch clones even a dense matrix, unless it runs along one side.
void check_batch(const at::Tensor& batch, int64_t count) {
  constexpr int64_t access_bytes = 16;
  require(batch.dim() == 3 && batch.size(0) == count && on_device(batch),
          "baddbmm takes equally many matrices on the device");
  require(runs_along(batch, 1) || runs_along(batch, 2), "baddbmm need not clone an operand");
  const auto aligned = [&](int64_t values) {
    return values * batch.element_size() % access_bytes == 0;
  };
  require(reinterpret_cast<uintptr_t>(batch.data_ptr()) % access_bytes == 0 &&
              aligned(batch.stride(0)) && aligned(std::max(batch.stride(1), batch.stride(2))),
          "every row of a batch is aligned for cuBLAS's fast kernels");
}

at::Tensor& baddbmm_to_type(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                            at::ScalarType type, const at::Scalar& beta, const at::Scalar& alpha,
                            at::Tensor& out) {
  for (const at::Tensor& batch : {out, a, b}) check_batch(batch, out.size(0));
  require(out.is_same(addend), "baddbmm's addend and output are one object, or it would be copied");
  for (int64_t index = 0; index < out.size(0); ++index) {
    at::Tensor sums = out[index];
    addmm_to_type(sums, a[index], b[index], type, beta, alpha, sums);
  }
  return out;
}

// cuBLAS does not say how it rounds factors to TF32. This cuts them off, which is the worse way.
at::Tensor as_multiplied(const at::Tensor& factor) {
  constexpr int32_t tf32_bits = -(1 << 13);
  const bool is_tf32 =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
      at::Float32Precision::TF32;
  return is_tf32 ? factor.view(at::kInt).bitwise_and(tf32_bits).view(at::kFloat) : factor;
}

at::Tensor& baddbmm_of_float32(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                               const at::Scalar& beta, const at::Scalar& alpha, at::Tensor& out) {
  if (!on_device(out)) return at::cpu::baddbmm_outf(addend, a, b, beta, alpha, out);
  for (const at::Tensor& batch : {out, a, b}) {
    check_batch(batch, out.size(0));
    require(batch.scalar_type() == at::kFloat, "baddbmm without a type is given float32");
  }
  require(out.is_same(addend), "baddbmm's addend and output are one object, or it would be copied");
  require(out.size(1) == a.size(1) && out.size(2) == b.size(2),
          "baddbmm's output has the product's shape, or it would be resized");
  require(out.data_ptr() != a.data_ptr() && out.data_ptr() != b.data_ptr(),
          "baddbmm's output lies apart from its factors");
  const InsideKernel inside;
  ++gpu().readings.float32_batches;
  at::Tensor sums = as_multiplied(a).bmm(as_multiplied(b)).mul_(alpha);
  if (beta.toDouble() != 0) sums.add_(addend, beta);
  return out.copy_(sums);
}

}  // namespace

void register_addmm(torch::Library& aten) {
  aten.impl("addmm.out", TORCH_FN(addmm_to_same_type));
  aten.impl("addmm.dtype_out", TORCH_FN(addmm_to_type));
  aten.impl("baddbmm.out", TORCH_FN(baddbmm_of_float32));
  aten.impl("baddbmm.dtype_out", TORCH_FN(baddbmm_to_type));
}

void reset_cublas() { at::globalContext().setAllowBF16ReductionCuBLAS(true); }

}  // namespace longtune::stand_in
