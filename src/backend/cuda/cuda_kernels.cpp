#include "backend/cuda/cuda_kernels.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>

namespace longtune::cuda {
namespace {

// The names of the kernels that have a fused form: all but those that PyTorch's operators do well.
const std::set<std::string_view>& fusable() {
  static const auto names = [] {
    std::set<std::string_view> all{"add_and_norm", "norm_and_rotate", "merge_attention",
                                   "lone_attention", "matmul_attention"};
#define LONGTUNE_KERNEL(name, parameters, cost) all.insert(#name);
#include "backend/kernel_list.inc"
    for (const char* name : {"fill", "gemm", "attention", "attention_backward"}) all.erase(name);
    return all;
  }();
  return names;
}

}  // namespace

CudaKernels::CudaKernels(const Driver& driver, c10::Device device, Launch launch)
    : TorchKernels(device), driver_(driver), launch_(std::move(launch)) {
  if (launch_) fused_ = fusable();
}

bool CudaKernels::fuses_all() const { return fused_.size() == fusable().size(); }

void CudaKernels::set_workspace(Tensor bytes) {
  partial_sums_ = bytes.slice_columns({0, partial_sum_bytes});
  uintptr_t address = bytes.address() + partial_sum_bytes;
  static_assert(2 * sizeof(Offsets::known) <= offsets_bytes);
  for (Offsets* offsets : {&query_offsets_, &key_offsets_}) {
    offsets->words = {Space::device, address, DType::int32, std::ssize(offsets->known), 1};
    offsets->known.fill(-1);
    address += offsets_bytes / 2;
  }
}

void CudaKernels::fill(Tensor out, double value) { TorchKernels::fill(out, value); }

void CudaKernels::gemm(Tensor out, Factor a, Factor b, Write write, double scale) {
  if (a.tensor.dtype() != DType::bfloat16 || b.tensor.dtype() != DType::bfloat16) {
    return TorchKernels::gemm(out, a, b, write, scale);
  }
  const auto factor = [&](Factor matrix) {
    return matrix.transposed ? view(matrix.tensor).t() : view(matrix.tensor);
  };
  // Passing one object as both the addend and the output makes PyTorch sum in place.
  at::Tensor sums = view(out);
  const int kept = write == Write::add ? 1 : 0;
  if (out.dtype() == DType::bfloat16) {
    at::addmm_out(sums, sums, factor(a), factor(b), kept, scale);
  } else {
    at::addmm_out(sums, sums, factor(a), factor(b), at::kFloat, kept, scale);
  }
}

}  // namespace longtune::cuda
