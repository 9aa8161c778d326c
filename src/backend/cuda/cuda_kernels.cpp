#include "backend/cuda/cuda_kernels.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/addmm.h>

#include <algorithm>

namespace longtune::cuda {
namespace {

// The names of the kernels that have a fused form: all but those that PyTorch's operators do well.
const std::set<std::string_view>& fusable() {
  static const auto names = [] {
    std::set<std::string_view> all{"add_and_norm", "norm_and_rotate", "merge_attention"};
#define LONGTUNE_KERNEL(name, parameters, cost) all.insert(#name);
#include "backend/kernel_list.inc"
    for (const char* name : {"fill", "gemm", "attention", "attention_backward"}) all.erase(name);
    return all;
  }();
  return names;
}

bool suits_flash(const AttentionInputs& block) {
  constexpr int64_t access_bytes = 16;
  const auto suits = [&](Tensor tensor) {
    return tensor.dtype() == block.queries.dtype() && tensor.address() % access_bytes == 0 &&
           tensor.stride() * size_of(tensor.dtype()) % access_bytes == 0;
  };
  return flash_attention.supports(head_shape_of(block)) && suits(block.queries) &&
         suits(block.keys) && suits(block.values);
}

// A contiguous tensor of PyTorch's as a matrix. It may be freed as soon as its kernel is launched,
// since whatever reuses its memory runs later on the same stream.
Tensor as_matrix(const at::Tensor& tensor, DType dtype) {
  return {Space::device, reinterpret_cast<uintptr_t>(tensor.data_ptr()), dtype, tensor.size(0),
          tensor.numel() / tensor.size(0)};
}

}  // namespace

// One call of flash attention, in its form for samples of any lengths. The dense form would be a
// second path, with temporaries that depend on the card.
struct CudaKernels::Call {
  Span rows;  // of the block's queries
  Span key_rows;
  at::Tensor queries;  // [tokens, heads, head_dim], as are the next two
  at::Tensor keys;
  at::Tensor values;
  at::Tensor query_offsets;
  at::Tensor key_offsets;
  // Upper bounds on a sample's length. With `most_queries` at 2 or more, flash attention avoids its
  // decoding path, whose log-sum-exp has another layout. It takes the open side of a window to be
  // `most_keys` wide, so that must cover the queries too.
  int64_t most_queries;
  int64_t most_keys;
};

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

template <typename Body>
void CudaKernels::each_call(const AttentionInputs& block, Body body) {
  const auto heads = [&](Tensor tensor, Span rows) {
    return view(tensor.slice(rows)).unflatten(1, {-1, block.head_dim});
  };
  const auto call = [&](std::span<const int32_t> queries, std::span<const int32_t> keys) {
    const Span rows{queries.front(), queries.back()};
    const Span key_rows{keys.front(), keys.back()};
    int64_t most_queries = 2;
    int64_t most_keys = 0;
    for (size_t end = 1; end < queries.size(); ++end) {
      most_queries = std::max<int64_t>(most_queries, queries[end] - queries[end - 1]);
      most_keys = std::max<int64_t>({most_keys, most_queries, keys[end] - keys[end - 1]});
    }
    const at::Tensor query_offsets = write_offsets(query_offsets_, queries);
    const bool same = queries.data() == keys.data();
    body(Call{rows, key_rows, heads(block.queries, rows), heads(block.keys, key_rows),
              heads(block.values, key_rows), query_offsets,
              same ? query_offsets : write_offsets(key_offsets_, keys), most_queries, most_keys});
  };

  const std::span<const int32_t> boundaries = block.mask.boundaries;
  if (boundaries.empty()) {
    return call(std::array{0, static_cast<int32_t>(block.queries.rows())},
                std::array{0, static_cast<int32_t>(block.keys.rows())});
  }
  const Span samples{0, std::ssize(boundaries) - 1};
  for (const Span some : Parts{samples, flash_samples_a_call}) {
    const std::span<const int32_t> theirs = boundaries.subspan(some.begin, some.size() + 1);
    call(theirs, theirs);
  }
}

void CudaKernels::attention(AttentionOutputs merged, AttentionInputs block) {
  if (!suits_flash(block)) return TorchKernels::attention(merged, block);
  const Mask& mask = block.mask;
  each_call(block, [&](const Call& call) {
    const auto results = at::_flash_attention_forward(
        call.queries, call.keys, call.values, call.query_offsets, call.key_offsets,
        call.most_queries, call.most_keys, /*dropout_p=*/0, /*is_causal=*/mask.right == 0,
        /*return_debug_mask=*/false, block.scale, mask.left, mask.right);
    merge_attention({merged.values.slice(call.rows), merged.log_sum_exp.slice(call.rows)},
                    as_matrix(std::get<0>(results).contiguous(), DType::bfloat16),
                    as_matrix(std::get<1>(results).contiguous(), DType::float32));
  });
}

void CudaKernels::attention_backward(AttentionGradients gradients, Tensor d_values,
                                     AttentionOutputs merged, AttentionInputs block) {
  const bool narrow =
      d_values.dtype() == DType::bfloat16 && merged.values.dtype() == DType::bfloat16;
  if (!narrow || !suits_flash(block)) {
    return TorchKernels::attention_backward(gradients, d_values, merged, block);
  }
  const Mask& mask = block.mask;
  each_call(block, [&](const Call& call) {
    const auto as_queries = [&](Tensor tensor) {
      return view(tensor.slice(call.rows)).unflatten(1, {-1, block.head_dim});
    };
    // Flash attention takes the log-sum-exp to be contiguous by head, and does not check.
    const at::Tensor log_sum_exp = view(merged.log_sum_exp.slice(call.rows)).t().contiguous();
    const at::Tensor no_dropout_state = log_sum_exp.new_empty({2}, at::kUInt64);
    const auto [d_q, d_k, d_v] = at::_flash_attention_backward(
        as_queries(d_values), call.queries, call.keys, call.values, as_queries(merged.values),
        log_sum_exp, call.query_offsets, call.key_offsets, call.most_queries, call.most_keys,
        /*dropout_p=*/0, /*is_causal=*/mask.right == 0, no_dropout_state, no_dropout_state,
        block.scale, mask.left, mask.right);
    add(gradients.queries.slice(call.rows), as_matrix(d_q.contiguous(), DType::bfloat16));
    add(gradients.keys.slice(call.key_rows), as_matrix(d_k.contiguous(), DType::bfloat16));
    add(gradients.values.slice(call.key_rows), as_matrix(d_v.contiguous(), DType::bfloat16));
  });
}

}  // namespace longtune::cuda
