#include <algorithm>

#include "backend/cuda/attention_operators.h"
#include "backend/cuda/cuda_kernels.h"

namespace longtune::cuda {
namespace {

bool can_run(const AttentionImplementation& implementation, const AttentionInputs& block) {
  constexpr int64_t access_bytes = 16;
  const auto suits = [&](Tensor tensor) {
    return tensor.dtype() == block.queries.dtype() && tensor.address() % access_bytes == 0 &&
           tensor.stride() * size_of(tensor.dtype()) % access_bytes == 0;
  };
  return implementation.supports(head_shape_of(block)) && suits(block.queries) &&
         suits(block.keys) && suits(block.values);
}

bool suits_flash(const AttentionInputs& block) { return can_run(flash_attention, block); }

bool suits_flash(const AttentionInputs& block, Tensor values, Tensor d_values) {
  return suits_flash(block) && values.dtype() == DType::bfloat16 &&
         d_values.dtype() == DType::bfloat16;
}

bool repeats_queries(std::span<const AttentionCall> calls) {
  return std::ranges::any_of(calls, &AttentionCall::repeats_queries);
}

// A contiguous tensor of PyTorch's as a matrix. It may be freed as soon as its kernel is launched,
// since whatever reuses its memory runs later on the same stream.
Tensor as_matrix(const at::Tensor& tensor, DType dtype = DType::bfloat16) {
  return {Space::device, reinterpret_cast<uintptr_t>(tensor.data_ptr()), dtype, tensor.size(0),
          tensor.numel() / tensor.size(0)};
}

}  // namespace

// A graph of cuDNN's is built for its tensors' strides, and PyTorch reuses it without looking at
// those of the outputs. So only tensors that lie as they did in the trial get fixed shapes.
std::vector<AttentionCall> CudaKernels::calls_of(const AttentionInputs& block,
                                                 std::initializer_list<Tensor> outputs) const {
  const bool as_tried = block.queries.contiguous() &&
                        std::ranges::all_of(outputs, &Tensor::contiguous) &&
                        block.keys.stride() == 2 * block.keys.columns() &&
                        block.values.stride() == block.keys.stride();
  return calls_for(block, as_tried ? libraries_.cudnn : std::span<const FixedShape>{});
}

const AttentionOperator& CudaKernels::operator_for(const AttentionInputs& block,
                                                   const AttentionCall& call) const {
  if (call.fixed) return cudnn_operator;
  const bool has_flash_3 = std::ranges::count(libraries_.flash_3, head_shape_of(block)) > 0;
  return has_flash_3 ? flash_3_operator : flash_2_operator;
}

at::Tensor CudaKernels::heads_of(Tensor tensor, Span rows, int64_t head_dim) const {
  return view(tensor.slice(rows)).unflatten(1, {-1, head_dim});
}

// A memset is ordered on the stream and reads no host memory, so the host never waits.
at::Tensor CudaKernels::write_offsets(Offsets& offsets, std::span<const int32_t> boundaries) {
  for (int64_t index = 0; index < std::ssize(boundaries); ++index) {
    const int32_t offset = boundaries[index] - boundaries.front();
    if (offsets.known.at(index) == offset) continue;
    driver_.set_words(offsets.words.slice({index, index + 1}).address(), offset, 1, compute_stream);
    offsets.known.at(index) = offset;
  }
  return view(offsets.words.first(std::ssize(boundaries))).flatten();
}

Operands CudaKernels::operands_of(const AttentionInputs& block, const AttentionCall& call) {
  Operands in{.queries = heads_of(block.queries, call.queries, block.head_dim),
              .keys = heads_of(block.keys, call.keys, block.head_dim),
              .values = heads_of(block.values, call.keys, block.head_dim),
              .scale = block.scale,
              .left = call.mask.left,
              .right = call.mask.right};
  if (call.fixed) return in;
  const std::span<const int32_t> samples = call.mask.boundaries;
  if (samples.empty()) {
    const auto ends = [](Span rows) { return std::array{0, static_cast<int32_t>(rows.size())}; };
    in.query_offsets = write_offsets(query_offsets_, ends(call.queries));
    in.key_offsets = write_offsets(key_offsets_, ends(call.keys));
    in.most_queries = std::max(in.most_queries, call.queries.size());
    in.most_keys = std::max(in.most_queries, call.keys.size());
    return in;
  }
  in.query_offsets = in.key_offsets = write_offsets(query_offsets_, samples);
  for (size_t end = 1; end < samples.size(); ++end) {
    in.most_queries = std::max<int64_t>(in.most_queries, samples[end] - samples[end - 1]);
  }
  in.most_keys = in.most_queries;
  return in;
}

Attended CudaKernels::attend(const AttentionInputs& block, const AttentionCall& call) {
  const Attended out = operator_for(block, call).forward(operands_of(block, call));
  return {out.values.contiguous(), out.log_sum_exp.contiguous()};
}

std::array<at::Tensor, 3> CudaKernels::attend_backward(Tensor d_values, AttentionOutputs merged,
                                                       const AttentionInputs& block,
                                                       const AttentionCall& call) {
  const Attended out{heads_of(merged.values, call.queries, block.head_dim),
                     view(merged.log_sum_exp.slice(call.queries)).t().contiguous()};
  const auto [d_q, d_k, d_v] = operator_for(block, call)
                                   .backward(operands_of(block, call), out,
                                             heads_of(d_values, call.queries, block.head_dim));
  return {d_q.contiguous(), d_k.contiguous(), d_v.contiguous()};
}

bool CudaKernels::runs_by_matmuls(const AttentionInputs& block) const {
  return !is_plain("matmul_attention") && !suits_flash(block) && can_run(matmul_attention, block);
}

void CudaKernels::attention(AttentionOutputs merged, AttentionInputs block) {
  if (runs_by_matmuls(block)) return attend_by_matmuls(merged, block);
  if (!suits_flash(block)) return TorchKernels::attention(merged, block);
  for (const AttentionCall& call : calls_of(block)) {
    const Attended out = attend(block, call);
    merge_attention({merged.values.slice(call.queries), merged.log_sum_exp.slice(call.queries)},
                    as_matrix(out.values), as_matrix(out.log_sum_exp, DType::float32));
  }
}

void CudaKernels::attention_backward(AttentionGradients gradients, Tensor d_values,
                                     AttentionOutputs merged, AttentionInputs block) {
  if (runs_by_matmuls(block)) return attend_backward_by_matmuls(gradients, d_values, merged, block);
  if (!suits_flash(block, merged.values, d_values)) {
    return TorchKernels::attention_backward(gradients, d_values, merged, block);
  }
  for (const AttentionCall& call : calls_of(block, {merged.values, d_values})) {
    const auto [d_q, d_k, d_v] = attend_backward(d_values, merged, block, call);
    add(gradients.queries.slice(call.queries), as_matrix(d_q));
    add(gradients.keys.slice(call.keys), as_matrix(d_k));
    add(gradients.values.slice(call.keys), as_matrix(d_v));
  }
}

void CudaKernels::lone_attention(AttentionOutputs out, Tensor staging, AttentionInputs block) {
  const std::vector<AttentionCall> calls = calls_of(block);
  if (is_plain("lone_attention") || !suits_flash(block) || repeats_queries(calls)) {
    return Kernels::lone_attention(out, staging, block);
  }
  for (const AttentionCall& call : calls) {
    const Attended result = attend(block, call);
    view(out.log_sum_exp.slice(call.queries)).copy_(result.log_sum_exp.t());
    convert(out.values.slice(call.queries), as_matrix(result.values));
  }
}

void CudaKernels::lone_attention_backward(AttentionGradients gradients, Tensor d_values,
                                          AttentionOutputs out, AttentionInputs block) {
  const std::vector<AttentionCall> calls = calls_of(block, {out.values, d_values});
  if (is_plain("lone_attention") || !suits_flash(block, out.values, d_values) ||
      repeats_queries(calls)) {
    return Kernels::lone_attention_backward(gradients, d_values, out, block);
  }
  for (const AttentionCall& call : calls) {
    const auto write = [&](Tensor sums, const at::Tensor& share) {
      if (call.repeats_keys) return add(sums.slice(call.keys), as_matrix(share));
      convert(sums.slice(call.keys), as_matrix(share));
    };
    const auto [d_q, d_k, d_v] = attend_backward(d_values, out, block, call);
    convert(d_values.slice(call.queries), as_matrix(d_q));
    write(gradients.keys, d_k);
    write(gradients.values, d_v);
  }
}

}  // namespace longtune::cuda
