// Attention for the heads that flash attention lacks. A few queries at a time meet the keys that
// they see, a few at a time, through batches of matmuls with a fused softmax between them.
//
// A batch has a matmul for each key head. Keys, values and their gradients are used where they lie.
// What belongs to the queries is stacked head by head, so that a group's heads are one matrix.

#include <ATen/core/Tensor.h>
#include <ATen/ops/baddbmm.h>

#include "backend/cuda/launches.h"

namespace longtune::cuda {
namespace {

static_assert(MatmulSteps::most_queries == fused::queries_a_launch);
static_assert(MatmulSteps::most_keys <= fused::block_threads * fused::pack_size,
              "the softmax has a thread for each pack of a row");

// out = or += scale * a b, for each matrix of a batch.
void multiply_batch(at::Tensor out, const at::Tensor& a, const at::Tensor& b, Write write,
                    double scale = 1) {
  at::baddbmm_out(out, out, a, b, at::kFloat, write == Write::add ? 1 : 0, scale);
}

}  // namespace

class CudaKernels::MatmulAttention {
 public:
  MatmulAttention(CudaKernels& kernels, const AttentionInputs& block, Direction direction)
      : kernels_(kernels),
        block_(block),
        shape_(head_shape_of(block)),
        steps_(shape_, block.queries.rows(), block.keys.rows()),
        scratch_(steps_.scratch(direction, std::bind_front(&MatmulAttention::allocate, this))) {}

  void forward(AttentionOutputs merged) {
    for (const Span queries : Parts{{0, block_.queries.rows()}, steps_.queries}) {
      const Tensor values = merged.values.slice(queries);
      const Tensor sums = stacked(scratch_.sums, queries);
      const Tensor log_sum_exp = by_head(scratch_.statistics, queries);
      stack(scratch_.queries, block_.queries, queries);
      for (const Span keys : Parts{MatmulSteps::keys_for(block_, queries), steps_.keys}) {
        const Tensor weights = scores_in(scratch_.weights, queries, keys);
        const fused::Runs rows{
            weights.rows(), 1, keys.size(),
            power_of_two_for(fused::packs_in(keys.size()), fused::block_threads)};
        kernels_.start(blocks_for(rows),
                       fused::MatmulAttentionSoftmax{rows, writable(weights), wide(log_sum_exp),
                                                     compute_scores(queries, keys)});
        multiply_batch(groups_of(sums), groups_of(weights), heads_of(block_.values, keys),
                       Write::assign);
        const fused::Runs heads = runs_of(values, shape_.head_dim);
        kernels_.start(blocks_for(heads),
                       fused::MatmulAttentionMerge{{heads, wide(values),
                                                    wide(merged.log_sum_exp.slice(queries)),
                                                    wide(sums), wide(log_sum_exp)}});
      }
    }
  }

  void backward(AttentionGradients gradients, Tensor d_values, AttentionOutputs merged) {
    for (const Span queries : Parts{{0, block_.queries.rows()}, steps_.queries}) {
      stack(scratch_.queries, block_.queries, queries);
      stack(scratch_.d_values, d_values, queries, merged.values.slice(queries));
      const Tensor d_queries = stacked(scratch_.sums, queries);
      Write write = Write::assign;
      for (const Span keys : Parts{MatmulSteps::keys_for(block_, queries), steps_.keys}) {
        differentiate_softmax(merged.log_sum_exp, queries, keys);
        const at::Tensor weights = groups_of(scores_in(scratch_.weights, queries, keys));
        const at::Tensor d_scores = groups_of(scores_in(scratch_.d_scores, queries, keys));
        multiply_batch(heads_of(gradients.values, keys), weights.mT(),
                       groups_of(stacked(scratch_.d_values, queries)), Write::add);
        multiply_batch(heads_of(gradients.keys, keys), d_scores.mT(),
                       groups_of(stacked(scratch_.queries, queries)), Write::add, block_.scale);
        multiply_batch(groups_of(d_queries), d_scores, heads_of(block_.keys, keys),
                       std::exchange(write, Write::add), block_.scale);
      }
      const Tensor sums = gradients.queries.slice(queries);
      const fused::Runs heads = runs_of(sums, shape_.head_dim);
      kernels_.start(blocks_for(heads),
                     fused::MatmulAttentionUnstack{heads, wide(sums), wide(d_queries)});
    }
  }

 private:
  // It may be freed before its kernels have run, since whatever reuses it runs on the same stream.
  Tensor allocate(DType dtype, int64_t rows, int64_t columns) {
    const at::Tensor& bytes = owned_.emplace_back(
        kernels_.view(block_.queries).new_empty({rows * columns * size_of(dtype)}, at::kByte));
    return {Space::device, reinterpret_cast<uintptr_t>(bytes.data_ptr()), dtype, rows, columns};
  }

  // The parts of the scratch that these queries use.
  Tensor stacked(Tensor buffer, Span queries) const {
    return buffer.first(shape_.heads * queries.size());
  }
  Tensor by_head(Tensor buffer, Span queries) const {
    return stacked(buffer, queries).reshaped(shape_.heads, queries.size());
  }
  Tensor scores_in(Tensor buffer, Span queries, Span keys) const {
    return stacked(buffer, queries).slice_columns({0, keys.size()});
  }

  // Batches, with a matrix for each key head. The strides are spelled out, since PyTorch may give a
  // dimension of size 1 a stride for which it would then copy the matrix.
  at::Tensor groups_of(Tensor stack) const {
    const int64_t rows = stack.rows() / shape_.key_heads;
    return kernels_.view(stack).as_strided({shape_.key_heads, rows, stack.columns()},
                                           {rows * stack.stride(), stack.stride(), 1});
  }
  at::Tensor heads_of(Tensor tokens, Span keys) const {
    return kernels_.view(tokens.slice(keys))
        .as_strided({shape_.key_heads, keys.size(), shape_.head_dim},
                    {shape_.head_dim, tokens.stride(), 1});
  }

  // With `outputs`, `all` is their gradient, and each head's dot product of the two is left too.
  void stack(Tensor buffer, Tensor all, Span queries, Tensor outputs = {}) {
    const fused::Runs heads = runs_of(all.slice(queries), shape_.head_dim);
    const Tensor means = outputs.empty() ? Tensor{} : by_head(scratch_.statistics, queries);
    kernels_.start(blocks_for(heads), fused::MatmulAttentionStack{
                                          heads, writable(stacked(buffer, queries)), wide(means),
                                          readable(all.slice(queries)), readable(outputs)});
  }

  fused::ScoreBlock compute_scores(Span queries, Span keys) {
    const Tensor scores = scores_in(scratch_.scores, queries, keys);
    multiply_batch(groups_of(scores), groups_of(stacked(scratch_.queries, queries)),
                   heads_of(block_.keys, keys).mT(), Write::assign, block_.scale);
    fused::ScoreBlock result{.scores = wide(scores),
                             .cap = cap_of(block_.soft_cap),
                             .queries = static_cast<int>(queries.size())};
    for (int64_t query = 0; query < queries.size(); ++query) {
      const Span seen = keys_seen_by(block_, queries.begin + query).overlap(keys);
      if (seen.empty()) continue;
      result.first_keys[query] = static_cast<uint16_t>(seen.begin - keys.begin);
      result.end_keys[query] = static_cast<uint16_t>(seen.end - keys.begin);
    }
    return result;
  }

  void differentiate_softmax(Tensor log_sum_exp, Span queries, Span keys) {
    const auto part = [&](Tensor buffer) { return scores_in(buffer, queries, keys); };
    multiply_batch(groups_of(part(scratch_.d_weights)),
                   groups_of(stacked(scratch_.d_values, queries)),
                   heads_of(block_.values, keys).mT(), Write::assign);
    kernels_.start(blocks_for(part(scratch_.scores)),
                   fused::MatmulAttentionSoftmaxBackward{
                       .weights = writable(part(scratch_.weights)),
                       .d_scores = writable(part(scratch_.d_scores)),
                       .d_weights = wide(part(scratch_.d_weights)),
                       .means = wide(by_head(scratch_.statistics, queries)),
                       .merged_log_sum_exp = wide(log_sum_exp.slice(queries)),
                       .block = compute_scores(queries, keys)});
  }

  CudaKernels& kernels_;
  const AttentionInputs& block_;
  HeadShape shape_;
  MatmulSteps steps_;
  std::vector<at::Tensor> owned_;
  MatmulScratch scratch_;
};

void CudaKernels::attend_by_matmuls(AttentionOutputs merged, const AttentionInputs& block) {
  MatmulAttention{*this, block, Direction::forward}.forward(merged);
}

void CudaKernels::attend_backward_by_matmuls(AttentionGradients gradients, Tensor d_values,
                                             AttentionOutputs merged,
                                             const AttentionInputs& block) {
  MatmulAttention{*this, block, Direction::backward}.backward(gradients, d_values, merged);
}

}  // namespace longtune::cuda
