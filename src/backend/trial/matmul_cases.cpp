#include <algorithm>

#include "backend/trial/cases.h"

namespace longtune {
namespace {

// Keys and values share rows, as they do in a run.
AttentionInputs inputs_from(Tensor queries, Tensor keys_values, int64_t head_dim, double scale) {
  const Span columns{0, keys_values.columns()};
  return {.queries = queries,
          .keys = keys_values.slice_columns(columns.share(0, 2)),
          .values = keys_values.slice_columns(columns.share(1, 2)),
          .head_dim = head_dim,
          .scale = scale};
}

}  // namespace

void MatmulCase::operator()(Trial& trial) const {
  const auto factor = [&](DType dtype, Extent shape, Transposed which) -> Factor {
    if (which != transposed) return trial.input(dtype, shape);
    return longtune::transposed(trial.input(dtype, {shape.columns, shape.rows}));
  };
  const Sum rounded = write == Write::add ? Sum{4096, 4, 2} : through_bfloat16;
  const Sum sum = trial.bound(random_walk(depth), out == DType::bfloat16 ? rounded : in_any_order);
  const Tensor result = trial.destination(out, {rows, columns}, sum, write);
  const Factor left = factor(a, {rows, depth}, Transposed::a);
  const Factor right = factor(b, {depth, columns}, Transposed::b);
  trial.kernels().gemm(result, left, right, write, write == Write::add ? -0.75 : 1);
}

void AttentionCase::operator()(Trial& trial) const {
  const Extent shape{queries, heads * head_dim};
  const Tensor query = trial.input(dtype, shape, trial.random(-3 * sharpness, 3 * sharpness));
  const auto block_of = [&](int64_t tokens) {
    const Tensor keys_values = trial.input(dtype, {tokens, 2 * key_heads * head_dim});
    return inputs_from(query, keys_values, head_dim, scale);
  };
  std::vector blocks{block_of(keys)};
  blocks.front().mask = mask;
  if (other_keys > 0) blocks.push_back(block_of(other_keys));

  const Sum over_keys{keys + other_keys + head_dim, sharpness};
  AttentionOutputs merged{
      trial.updated(DType::float32, shape, trial.bound(over_keys, through_bfloat16), constant(0)),
      trial.updated(DType::float32, {queries, heads}, trial.bound(over_keys), constant(-HUGE_VAL))};
  for (const AttentionInputs& block : blocks) trial.kernels().attention(merged, block);

  // The reference cannot round its own outputs to bfloat16, so both get the same random ones.
  if (dtype != DType::float32) merged.values = trial.input(dtype, shape);
  Sum over_queries = random_walk(queries * heads / key_heads + head_dim);
  over_queries.magnitude *= sharpness * sharpness;
  const auto gradient = [&](Tensor of, Sum sum) {
    return trial.updated(DType::float32, {of.rows(), of.columns()}, trial.bound(sum, {4096, 4, 4}));
  };
  const Tensor d_values = trial.input(dtype, shape);
  const Tensor d_queries = gradient(query, over_keys);
  for (const AttentionInputs& block : blocks) {
    trial.kernels().attention_backward(
        {d_queries, gradient(block.keys, over_queries), gradient(block.values, over_queries)},
        d_values, merged, block);
  }
}

// Rows that no query sees hold NaN, as those of a real cache may.
void DecodingCase::operator()(Trial& trial) const {
  const int64_t rows = std::ranges::max(seen, {}, &Span::end).end + 1;
  const Values cached = [&, random = trial.random()](int64_t row, int64_t column) {
    const auto sees = [&](Span keys) { return keys.holds({row, row + 1}); };
    return std::ranges::any_of(seen, sees) ? random(row, column) : NAN;
  };
  const Tensor cache = trial.input(dtype, {rows, 2 * key_heads * head_dim}, cached);
  const Extent shape{std::ssize(seen), heads * head_dim};
  const Tensor out = trial.output(dtype, shape, trial.bound({rows + head_dim, sharpness}));
  const Tensor queries = trial.input(dtype, shape, trial.random(-3 * sharpness, 3 * sharpness));
  trial.kernels().decode_attention(out, inputs_from(queries, cache, head_dim, scale), seen);
}

}  // namespace longtune
