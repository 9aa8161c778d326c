#pragma once

#include <algorithm>
#include <bit>

#include "backend/cuda/cuda_kernels.h"
#include "backend/cuda/fused_list.h"
#include "core/error.h"

// How tensors become the arguments and the grids of fused kernels.
namespace longtune::cuda {

inline fused::Format format_of(DType dtype) {
  if (dtype == DType::float32) return fused::Format::float32;
  if (dtype == DType::bfloat16) return fused::Format::bfloat16;
  return dtype == DType::float16 ? fused::Format::float16 : fused::Format::other;
}

// Kernels trust the types that they are given, so these check them.
inline fused::Matrix matrix_of(Tensor tensor, DType dtype) {
  if (tensor.empty()) return {};
  ensure(tensor.dtype() == dtype && tensor.space() == Space::device,
         "a fused kernel gets device tensors of the types that it takes");
  return {tensor.data(), tensor.rows(), tensor.columns(), tensor.stride(), format_of(dtype)};
}

inline fused::Matrix wide(Tensor tensor) { return matrix_of(tensor, DType::float32); }
inline fused::Matrix integers(Tensor tensor) { return matrix_of(tensor, DType::int32); }

inline fused::Matrix writable(Tensor tensor) {
  return tensor.dtype() == DType::bfloat16 ? matrix_of(tensor, DType::bfloat16) : wide(tensor);
}

inline fused::Matrix readable(Tensor tensor) {
  return tensor.dtype() == DType::float16 ? matrix_of(tensor, DType::float16) : writable(tensor);
}

inline fused::Quantized quantized(const QuantizedMatrix& matrix) {
  const auto block = static_cast<uint64_t>(matrix.block);
  const auto in_packs = [](int64_t values) { return values % fused::pack_size == 0; };
  fused::Quantized arguments{
      .words = integers(matrix.words),
      .code_words = static_cast<int>(matrix.code_words()),
      .block = static_cast<int>(matrix.block),
      .block_shift = std::countr_zero(block),
      .first_lead = static_cast<int>(matrix.first_lead),
      .lead_step = static_cast<int>(matrix.lead_step),
      .has_four_bits = matrix.has_four_bits(),
      .has_byte_scales = matrix.has_byte_scales(),
      .has_whole_packs = std::has_single_bit(block) && in_packs(matrix.block) &&
                         in_packs(matrix.columns) && in_packs(matrix.first_lead) &&
                         in_packs(matrix.lead_step)};
  if (matrix.has_four_bits())
    std::ranges::copy(values_of_codes(matrix.code), std::begin(arguments.code_values));
  return arguments;
}

inline fused::Cap cap_of(double cap) {
  return {static_cast<float>(cap), static_cast<float>(cap == 0 ? 0 : 1 / cap)};
}

inline int power_of_two_for(int64_t count, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(count, most))));
}

// Two packs for each thread, until a team is a whole block.
inline fused::Runs runs_of(Tensor tensor, int64_t width) {
  return {tensor.size() / width, tensor.columns() / width, width,
          power_of_two_for(divide_up(fused::packs_in(width), 2), fused::block_threads)};
}

inline int64_t blocks_for(Tensor tensor) {
  return divide_up(tensor.rows() * fused::packs_in(tensor.columns()), fused::block_threads);
}

inline int64_t blocks_for(const fused::Runs& runs) {
  return divide_up(runs.count * runs.team_threads, fused::block_threads);
}

template <typename Arguments>
void CudaKernels::start(int64_t blocks, Arguments arguments) {
  ensure(blocks > 0 && blocks <= INT32_MAX, "a kernel has work, and no more than a grid holds");
  launch_(entry_name(arguments), static_cast<uint32_t>(blocks), fused::block_threads, &arguments);
}

}  // namespace longtune::cuda
