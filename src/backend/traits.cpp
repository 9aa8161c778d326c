#include "backend/traits.h"

#include <algorithm>

#include "backend/attention_calls.h"
#include "backend/delta_steps.h"
#include "core/error.h"

namespace longtune {
namespace {

constexpr int64_t half_bytes = size_of(DType::bfloat16);
constexpr int64_t float_bytes = size_of(DType::float32);

// The forward pass allocates its output and log-sum-exp. The backward pass allocates more: the
// three gradients, those of keys and values again for every query head, and float32 sums for the
// queries with 128 spare rows for each sample.
int64_t flash_attention_bytes(const HeadShape& shape, const StepSizes& step) {
  const int64_t tile = step.tile_tokens;
  if (!step.learns) return tile * shape.heads * (shape.head_dim * half_bytes + float_bytes);
  const int64_t gradients = tile * (3 * shape.heads + 2 * shape.key_heads) * shape.head_dim;
  const int64_t padded_rows = tile + 128 * std::min(tile, flash_samples_a_call);
  const int64_t sums_a_head = round_up(shape.head_dim, 64) + 2;  // two for the softmax
  return gradients * half_bytes + padded_rows * shape.heads * sums_a_head * float_bytes;
}

// Counters, descriptors and the like, which cuDNN and FlashAttention-3 take in either direction.
constexpr int64_t bookkeeping_bytes = 1 << 20;

// Its backward pass has float32 sums for all three gradients, with the same spare rows and up to
// 128 more.
int64_t flash_attention_3_bytes(const HeadShape& shape, const StepSizes& step) {
  if (!step.learns) return flash_attention_bytes(shape, step) + bookkeeping_bytes;
  const int64_t tile = step.tile_tokens;
  const int64_t heads = shape.heads + 2 * shape.key_heads;
  const int64_t padded_rows = tile + 128 * (std::min(tile, flash_samples_a_call) + 1);
  const int64_t sums_a_row = heads * round_up(shape.head_dim, 64) + 3 * shape.heads;
  return tile * heads * shape.head_dim * half_bytes + padded_rows * sums_a_row * float_bytes +
         bookkeeping_bytes;
}

// cuDNN does not publish the size of its workspace. This allows for float32 sums of all three
// gradients for every query head, and a shape that takes more in its trial is not used.
int64_t cudnn_attention_bytes(const HeadShape& shape, const StepSizes& step) {
  if (!step.learns) return flash_attention_bytes(shape, step) + bookkeeping_bytes;
  const int64_t gradients = (shape.heads + 2 * shape.key_heads) * shape.head_dim;
  const int64_t sums = shape.heads * (3 * shape.head_dim + 3);
  return step.tile_tokens * (gradients * half_bytes + sums * float_bytes) + bookkeeping_bytes;
}

int64_t matmul_attention_bytes(const HeadShape& shape, const StepSizes& step) {
  int64_t bytes = 0;
  const auto count = [&](DType dtype, int64_t rows, int64_t columns) {
    bytes += rows * columns * size_of(dtype);
    return Tensor{};
  };
  MatmulSteps{shape, step.tile_tokens, step.tile_tokens}.scratch(
      step.learns ? Direction::backward : Direction::forward, count);
  return bytes;
}

// Plain attention holds several copies of a block's scores.
int64_t plain_attention_bytes(const HeadShape& shape, const StepSizes& step) {
  return 6 * shape.heads * step.tile_tokens * step.tile_tokens * float_bytes;
}

// The experts' kernels have several rows for each token. The clamped gate's backward pass holds the
// most copies of them. A matmul's plain form also copies one expert's matrix, or its gradient.
int64_t plain_expert_values(const StepSizes& step) {
  constexpr int64_t copies_of_rows = 6;
  constexpr int64_t copies_of_matrix = 4;
  const KernelShapes& shapes = step.shapes;
  return copies_of_rows * step.tile_tokens * shapes.chosen_experts * shapes.widest_expert_row +
         copies_of_matrix * shapes.expert_matrix_values;
}

// The delta rule's plain forms take a whole tile at once. For each value head and chunk they hold
// matrices of three shapes: tokens by a head's columns, tokens by tokens, and states. Their
// convolution needs less than that, except in decoding, where each token has a whole history.
int64_t plain_delta_values(const StepSizes& step) {
  if (!step.shapes.delta_heads) return 0;
  const DeltaHeads& heads = *step.shapes.delta_heads;
  const int64_t dim = std::max(heads.key_dim, heads.value_dim);
  const int64_t chunk = std::min(step.tile_tokens, plain_delta_chunk);
  const int64_t chunks = divide_up(step.tile_tokens, plain_delta_chunk);
  const int64_t rows = chunks * chunk * heads.value_heads;
  const int64_t state = heads.state_rows() * dim;
  if (step.learns) return rows * (16 * dim + 10 * (chunk + 2)) + 4 * (chunks + 1) * state;
  const int64_t channels = 2 * heads.key_width() + heads.value_width();
  return std::max({rows * (10 * dim + 8 * (chunk + 2)) + 2 * (chunks + 2) * state,
                   2 * (ConvolutionInputs::most_taps + 1) * step.tile_tokens * channels,
                   2 * std::min(step.tile_tokens, plain_decode_states) *
                       (state + 4 * heads.value_heads * dim)});
}

// A plain row kernel holds several float32 copies of its widest tensor at once.
int64_t plain_row_bytes(const StepSizes& step) {
  constexpr int64_t copies = 14;  // Dropout needs the most, with its int64 values.
  constexpr int64_t copies_of_logits = 4;
  int64_t values = std::max({copies * step.tile_tokens * step.shapes.widest_input,
                             copies * step.optimized_values, copies_of_logits * step.logits,
                             plain_expert_values(step), plain_delta_values(step)});
  if (step.shapes.has_quantized_weights) values += copies * plain_unpacked_values;
  for (const HeadShape& shape : step.shapes.heads) {
    const int64_t decoding = 4 * plain_decode_keys * shape.heads * shape.head_dim;
    if (!step.learns) values = std::max(values, decoding);
  }
  return values * float_bytes;
}

}  // namespace

const AttentionImplementation flash_attention{.head_multiple = 8,
                                              .largest_head_dim = 256,
                                              .only_dtype = DType::bfloat16,
                                              .temporary_bytes = flash_attention_bytes};
const AttentionImplementation flash_attention_3{.head_multiple = 8,
                                                .largest_head_dim = 256,
                                                .only_dtype = DType::bfloat16,
                                                .temporary_bytes = flash_attention_3_bytes};
const AttentionImplementation cudnn_attention{.head_multiple = 8,
                                              .largest_head_dim = 128,
                                              .only_dtype = DType::bfloat16,
                                              .temporary_bytes = cudnn_attention_bytes};
const AttentionImplementation matmul_attention{.head_multiple = 8,
                                               .only_dtype = DType::bfloat16,
                                               .takes_soft_cap = true,
                                               .by_matmuls = true,
                                               .temporary_bytes = matmul_attention_bytes};
const AttentionImplementation plain_attention{.takes_soft_cap = true,
                                              .temporary_bytes = plain_attention_bytes};

HeadShape head_shape_of(const AttentionInputs& block) {
  return {.heads = block.queries.columns() / block.head_dim,
          .key_heads = block.keys.columns() / block.head_dim,
          .head_dim = block.head_dim,
          .dtype = block.queries.dtype(),
          .has_soft_cap = block.soft_cap != 0};
}

bool AttentionImplementation::supports(const HeadShape& shape) const {
  return shape.head_dim % head_multiple == 0 && shape.head_dim <= largest_head_dim &&
         shape.dtype == only_dtype.value_or(shape.dtype) && (takes_soft_cap || !shape.has_soft_cap);
}

const AttentionImplementation* Traits::attention_for(const HeadShape& shape) const {
  const auto chosen = std::ranges::find_if(attention, [&](const AttentionImplementation& one) {
    return one.supports(shape) && !(one.by_matmuls && plain_row_kernels);
  });
  return chosen == attention.end() ? nullptr : &*chosen;
}

// Attention may call a row kernel while it holds its own temporaries, so the two are added.
int64_t Traits::temporary_bytes(const StepSizes& step) const {
  int64_t most = plain_matmuls ? 4 * step.weight_values * float_bytes : 0;
  for (const HeadShape& shape : step.shapes.heads) {
    const AttentionImplementation* chosen = attention_for(shape);
    ensure(chosen != nullptr, "some implementation of attention supports each layer");
    if (chosen->temporary_bytes) most = std::max(most, chosen->temporary_bytes(shape, step));
    for (const AttentionImplementation* faster : {&flash_attention_3, &cudnn_attention}) {
      if (!faster_attention || !faster->supports(shape)) continue;
      most = std::max(most, faster->temporary_bytes(shape, step));
    }
  }
  return most + (plain_row_kernels ? plain_row_bytes(step) : 0);
}

Traits cuda_traits(int capability) {
  return {.workspace_bytes = cuda_workspace_bytes,
          .attention = {flash_attention, matmul_attention, plain_attention},
          .faster_attention = capability >= hopper_capability,
          .fuses_lone_attention = true,
          .delta_scratch_values = DeltaSteps::scratch_values,
          .delta_rule_by_matmuls = true};
}

}  // namespace longtune
