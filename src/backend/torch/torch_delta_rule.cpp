#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/softplus.h>

#include <algorithm>
#include <cmath>

#include "backend/torch/float32_products.h"
#include "backend/torch/torch_kernels.h"
#include "backend/traits.h"

namespace longtune {
namespace {

at::Tensor dots(const at::Tensor& a, const at::Tensor& b) {
  return (a * b).sum(-1, /*keepdim=*/true);
}

// PyTorch's own threshold would show in float64.
at::Tensor exact_softplus(const at::Tensor& x) { return at::softplus(x, 1, /*threshold=*/40); }

// [rows, heads * dim] as [rows, value_heads, dim]. Value heads that share a head each get a copy.
at::Tensor by_value_heads(const at::Tensor& rows, int64_t heads, int64_t value_heads) {
  return rows.unflatten(1, {heads, 1, -1}).expand({-1, -1, value_heads / heads, -1}).flatten(1, 2);
}

// (I + lower)^-1 for strictly lower triangles, by forward substitution on diagonal blocks that
// double in size. A power series would take as few products, but cancels badly if keys repeat.
at::Tensor unit_inverse(const at::Tensor& lower) {
  const at::Tensor index = at::arange(lower.size(-1), lower.options().dtype(at::kLong));
  const at::Tensor differing_bits = index ^ index.unsqueeze(1);
  at::Tensor inverse = lower.new_zeros(lower.sizes()).masked_fill_(differing_bits == 0, 1);
  for (int64_t block = 1; block < lower.size(-1); block *= 2) {
    const at::Tensor joins_two_blocks = differing_bits.floor_divide(block) == 1;
    inverse.sub_(inverse.matmul(lower * joins_two_blocks).matmul(inverse));
  }
  return inverse;
}

// A tile in chunks, with all that depends only on its keys and rates. Every tensor is a matrix for
// each chunk and value head, most with a row for each token. For a chunk that finds the state S:
//
//   errors  = V - from_start (K S)
//   updates = inverse (strengths errors)
//   outputs = from_start (Q S) + (Q K^T * decays) updates
//   next S  = from_start[last] S + (to_end K)^T updates  =  matrices S + offsets(V)
//
// Only the last line is computed a chunk at a time. All that could join two samples is multiplied
// by a decay of exactly 0.
struct Chunks {
  DeltaHeads heads;
  int64_t tokens;
  int64_t size = std::min(tokens, plain_delta_chunk);
  at::Tensor keys;
  at::Tensor strengths;
  at::Tensor from_start;  // the decay from the chunk's first state to each token
  at::Tensor decays;      // from a column's token to a row's, and 0 above the diagonal
  at::Tensor to_end;      // from each token to the chunk's last state
  at::Tensor overlaps;    // K K^T * decays, below the diagonal
  at::Tensor inverse;     // of I + strengths overlaps
  at::Tensor erasures;    // the updates fall by erasures S
  at::Tensor matrices;

  Chunks(DeltaHeads shape, const at::Tensor& key_rows, const at::Tensor& rates,
         const at::Tensor& positions)
      : heads(shape),
        tokens(rates.size(0)),
        keys(split(key_rows, heads.key_heads)),
        strengths(split(rates.slice(1, 0, heads.value_heads), heads.value_heads)) {
    // Entry (i, j) sums tokens j to i by itself. With no sum subtracted from another, a large
    // log-decay costs its neighbours no accuracy, and an infinite one makes no NaN.
    const at::Tensor spans =
        split(rates.slice(1, heads.value_heads).masked_fill(positions == 0, -HUGE_VAL),
              heads.value_heads)
            .expand({-1, -1, -1, 1 + size})
            .tril()
            .cumsum(-2)
            .exp_()
            .tril_(1);
    from_start = spans.slice(-1, 0, 1);
    decays = spans.slice(-1, 1);
    to_end = decays.slice(-2, -1).mT();
    overlaps = scores(keys).tril_(-1);
    inverse = unit_inverse(strengths * overlaps);
    erasures = updates(from_start * keys);
    matrices = (to_end * keys).mT().matmul(erasures).neg_();
    matrices.diagonal(0, -2, -1).add_(from_start.select(-2, -1));
  }

  // From rows of `count` heads. The zeros that fill the last chunk leave a state as it is.
  at::Tensor split(const at::Tensor& rows, int64_t count) const {
    const at::Tensor padded = at::constant_pad_nd(rows, {0, 0, 0, round_up(tokens, size) - tokens});
    return by_value_heads(padded, count, heads.value_heads)
        .unflatten(0, {-1, size})
        .transpose(1, 2)
        .contiguous();
  }

  // Back to rows of `count` heads, each the sum of its copies.
  at::Tensor joined(const at::Tensor& chunks, int64_t count) const {
    return chunks.unflatten(1, {count, -1})
        .sum(2)
        .transpose(1, 2)
        .flatten(0, 1)
        .slice(0, 0, tokens);
  }

  at::Tensor scores(const at::Tensor& rows) const { return rows.matmul(keys.mT()).mul_(decays); }

  at::Tensor errors(const at::Tensor& values, const at::Tensor& states) const {
    return keys.matmul(states).mul_(from_start).neg_().add_(values);
  }

  at::Tensor updates(const at::Tensor& errors) const { return inverse.matmul(strengths * errors); }

  at::Tensor offsets(const at::Tensor& values) const {
    return (to_end * keys).mT().matmul(updates(values));
  }

  // The state that each chunk finds. `state` becomes the one after the last.
  at::Tensor carry(const at::Tensor& state, const at::Tensor& values) const {
    return through_maps(state, matrices, offsets(values), Direction::forward);
  }

  // The gradient of each chunk's last state. `d_state` becomes that of the tile's first.
  at::Tensor carry_back(const at::Tensor& d_state, const at::Tensor& queries,
                        const at::Tensor& d_out) const {
    const at::Tensor readers = (from_start * queries).sub_(scores(queries).matmul(erasures));
    return through_maps(d_state, matrices.mT(), readers.mT().matmul(d_out), Direction::backward);
  }

  // Takes `state` through each chunk's map. Returns what each was given, in its addend's place.
  static at::Tensor through_maps(const at::Tensor& state, const at::Tensor& factors,
                                 at::Tensor addends, Direction direction) {
    const at::Tensor current = state.view_as(addends[0]);
    for (int64_t step = 0; step < addends.size(0); ++step) {
      const int64_t chunk = direction == Direction::forward ? step : addends.size(0) - 1 - step;
      const at::Tensor next = addends[chunk].baddbmm(factors[chunk], current);
      addends[chunk].copy_(current);
      current.copy_(next);
    }
    return addends;
  }
};

// The gradients of the log-decays, from those of the logarithms of a chunk's three kinds of decay.
// Each token takes the spans that it lies in, so nothing has to cancel.
at::Tensor sum_over_spans(const at::Tensor& d_from_start, const at::Tensor& d_decays,
                          const at::Tensor& d_whole, const at::Tensor& d_to_end) {
  const at::Tensor d_spans = at::cat({d_from_start, d_decays}, -1);
  d_spans.slice(-2, -1).add_(at::cat({d_whole, d_to_end.mT()}, -1));
  return d_spans.slice(-1, 0, -1).cumsum(-1).tril_().sum(-2).unsqueeze(-1);
}

}  // namespace

void TorchKernels::delta_rates(Tensor rates, Tensor x, DecayWeights weights) {
  const auto halves = load(x).chunk(2, -1);
  const at::Tensor steps = exact_softplus(halves[1] + load(weights.bias));
  store(rates, at::cat({halves[0].sigmoid(), -load(weights.log_scale).exp() * steps}, -1));
}

void TorchKernels::delta_rates_backward(Tensor d_x, DecayWeights d_weights, Tensor d_rates,
                                        Tensor x, DecayWeights weights) {
  const auto halves = load(x).chunk(2, -1);
  const auto d_halves = load(d_rates).chunk(2, -1);
  const at::Tensor shifted = halves[1] + load(weights.bias);
  const at::Tensor d_steps = -load(weights.log_scale).exp() * d_halves[1];
  const at::Tensor d_shifted = d_steps * shifted.sigmoid();
  store(d_x, at::cat({d_halves[0] * halves[0].sigmoid() * (-halves[0]).sigmoid(), d_shifted}, -1));
  if (d_weights.bias.empty()) return;
  store(d_weights.log_scale, (d_steps * exact_softplus(shifted)).sum(0), Write::add);
  store(d_weights.bias, d_shifted.sum(0), Write::add);
}

void TorchKernels::delta_rule(Tensor out, Tensor state, DeltaInputs in) {
  const Float32Products without_tf32;
  const Chunks chunks{in.heads, load(in.keys), load(in.rates), load(in.positions)};
  const at::Tensor queries = chunks.split(load(in.queries), in.heads.key_heads);
  const at::Tensor values = chunks.split(load(in.values), in.heads.value_heads);
  const at::Tensor carried = load(state);
  const at::Tensor states = chunks.carry(carried, values);
  const at::Tensor outputs =
      chunks.scores(queries).matmul(chunks.updates(chunks.errors(values, states)));
  outputs.addcmul_(chunks.from_start, queries.matmul(states));
  store(out, chunks.joined(outputs, in.heads.value_heads));
  store(state, carried);
}

void TorchKernels::delta_rule_map(StateMap map, DeltaInputs in) {
  const Float32Products without_tf32;
  const Chunks chunks{in.heads, load(in.keys), load(in.rates), load(in.positions)};
  const at::Tensor offset = load(map.offset).zero_();
  chunks.carry(offset, chunks.split(load(in.values), in.heads.value_heads));
  store(map.offset, offset);
  at::Tensor matrix = chunks.matrices[0];
  for (int64_t chunk = 1; chunk < chunks.matrices.size(0); ++chunk)
    matrix = chunks.matrices[chunk].bmm(matrix);
  store(map.matrix, matrix);
}

void TorchKernels::delta_rule_backward(DeltaTokens gradients, Tensor d_state, Tensor d_out,
                                       Tensor state, DeltaInputs in) {
  const Float32Products without_tf32;
  const auto [key_heads, value_heads, key_dim, value_dim] = in.heads;
  const Chunks chunks{in.heads, load(in.keys), load(in.rates), load(in.positions)};
  const at::Tensor& keys = chunks.keys;
  const at::Tensor queries = chunks.split(load(in.queries), key_heads);
  const at::Tensor values = chunks.split(load(in.values), value_heads);
  const at::Tensor d_outputs = chunks.split(load(d_out), value_heads);
  const at::Tensor states = chunks.carry(load(state), values);
  const at::Tensor carried = load(d_state);
  const at::Tensor d_states = chunks.carry_back(carried, queries, d_outputs);
  store(d_state, carried);

  const at::Tensor scores = chunks.scores(queries);
  const at::Tensor errors = chunks.errors(values, states);
  const at::Tensor updates = chunks.updates(errors);
  // Of the errors, once the strengths have multiplied them.
  const at::Tensor d_scaled = chunks.inverse.mT().matmul(
      scores.mT().matmul(d_outputs).addcmul_(chunks.to_end, keys.matmul(d_states)));
  const at::Tensor d_scores = d_outputs.matmul(updates.mT());
  const at::Tensor d_lower = d_scaled.matmul(updates.mT()).neg_().tril_(-1);
  const at::Tensor d_strengths = dots(d_scaled, errors) + dots(d_lower, chunks.overlaps);
  const at::Tensor& d_values = d_scaled.mul_(chunks.strengths);
  const at::Tensor& d_overlaps = d_lower.mul_(chunks.strengths);
  store(gradients.values, chunks.joined(d_values, value_heads));

  // First what goes through the states: queries and keys read one, and keys write the next.
  const at::Tensor d_queries = d_outputs.matmul(states.mT()).mul_(chunks.from_start);
  const at::Tensor d_keys = d_values.matmul(states.mT()).mul_(-chunks.from_start);
  const at::Tensor d_written_keys = updates.matmul(d_states.mT()).mul_(chunks.to_end);
  const at::Tensor d_log_decays = sum_over_spans(
      dots(queries, d_queries) + dots(keys, d_keys),
      (d_scores * scores).addcmul_(d_overlaps, chunks.overlaps),
      chunks.from_start.slice(-2, -1) * dots(states, d_states).sum(-2, /*keepdim=*/true),
      dots(keys, d_written_keys));
  store(gradients.rates, chunks.joined(at::cat({d_strengths, d_log_decays}, 1), 2 * value_heads));

  d_scores.mul_(chunks.decays);
  d_overlaps.mul_(chunks.decays);
  d_queries.add_(d_scores.matmul(keys));
  d_keys.add_(d_written_keys).add_(d_scores.mT().matmul(queries));
  d_keys.add_((d_overlaps + d_overlaps.mT()).matmul(keys));
  store(gradients.queries, chunks.joined(d_queries, key_heads));
  store(gradients.keys, chunks.joined(d_keys, key_heads));
}

void TorchKernels::delta_state_backward(Tensor d_state, Tensor d_out, DeltaInputs in) {
  const Float32Products without_tf32;
  const Chunks chunks{in.heads, load(in.keys), load(in.rates), load(in.positions)};
  const at::Tensor carried = load(d_state);
  chunks.carry_back(carried, chunks.split(load(in.queries), in.heads.key_heads),
                    chunks.split(load(d_out), in.heads.value_heads));
  store(d_state, carried);
}

void TorchKernels::decode_delta_rule(Tensor out, Tensor states, DeltaInputs in, Tensor slots) {
  const Float32Products without_tf32;
  const DeltaHeads& heads = in.heads;
  for (const Span rows : Parts{{0, out.rows()}, plain_decode_states}) {
    // A matrix of one row for each token and value head.
    const auto vectors = [&](Tensor tensor, int64_t count) {
      return by_value_heads(load(tensor.slice(rows)), count, heads.value_heads).unsqueeze(2);
    };
    const auto rates =
        load(in.rates.slice(rows)).view({rows.size(), 2, heads.value_heads, 1, 1}).unbind(1);
    const at::Tensor keys = vectors(in.keys, heads.key_heads);
    const at::Tensor used = load(slots.slice(rows)).flatten();
    const at::Tensor state = view(states)
                                 .index_select(0, used)
                                 .masked_fill_(load(in.positions.slice(rows)) == 0, 0)
                                 .unflatten(1, {heads.value_heads, heads.key_dim, heads.value_dim})
                                 .mul_(rates[1].exp());
    const at::Tensor errors = vectors(in.values, heads.value_heads) - keys.matmul(state);
    state.addcmul_(keys.mT(), rates[0] * errors);
    store(out.slice(rows), vectors(in.queries, heads.key_heads).matmul(state));
    view(states).index_copy_(0, used, state.flatten(1));
  }
}

void TorchKernels::add_head_products(Tensor out, Factor a, Tensor b, int64_t heads) {
  const Float32Products without_tf32;
  const at::Tensor squares = load(a.tensor).unflatten(0, {heads, -1});
  store(out, (a.transposed ? squares.mT() : squares).bmm(load(b).unflatten(0, {heads, -1})),
        Write::add);
}

}  // namespace longtune
