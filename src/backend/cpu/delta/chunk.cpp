#define HWY_TARGET_INCLUDE "backend/cpu/delta/chunk.cpp"
#include "backend/cpu/each_target.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "backend/cpu/blocks-inl.h"
#include "backend/cpu/delta/chunk-inl.h"
#include "backend/cpu/delta/matrices-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

// The lanes that lie before `end`, of a vector that begins at `first`.
HWY_INLINE Floats before(int64_t end, int64_t first, Floats values) {
  const auto count = static_cast<size_t>(std::clamp<int64_t>(end - first, 0, lanes));
  return hn::IfThenElseZero(hn::FirstN(float_tag, count), values);
}

// The first `count` of a chunk's values become their exponentials, and the others 0.
HWY_INLINE void exponentiate(float* values, int64_t count) {
  for (int64_t at = 0; at < chunk_tokens; at += lanes) {
    store(values + at, at < count ? before(count, at, exponential(load(values + at))) : splat(0));
  }
}

void clear_diagonal(Tensor square) {
  for (int64_t i = 0; i < square.rows(); ++i) square.row<float>(i)[i] = 0;
}

}  // namespace

Chunk::Chunk(const DeltaBuffers& buffers, const DeltaInputs& in, int64_t head, Span tokens)
    : buffers_(buffers),
      in_(in),
      head_(head),
      group_(in.heads.value_heads / in.heads.key_heads),
      tokens_(tokens),
      outgoing_(buffers.decays.row<float>(size() - 1)) {
  read_rates();
  prepare(buffers_.keys, in_.keys);
  if (has_queries()) prepare(buffers_.queries, in_.queries);
  clear_diagonal(square(buffers_.keys.weights));
  scale_each_row(rows(buffers_.lasting_keys), buffers_.keys.vectors, outgoing_);
}

Tensor Chunk::value_part(Tensor all) const {
  return head_columns(all.slice(tokens_), head_, in_.heads.value_dim);
}

Tensor Chunk::key_part(Tensor all) const {
  return head_columns(all.slice(tokens_), head_ / group_, in_.heads.key_dim);
}

Tensor Chunk::transposed_copy(Tensor matrix) const {
  const Tensor out = buffers_.transposed_chunk.first(matrix.columns()).slice_columns({0, size()});
  transpose(out, matrix);
  return out;
}

// G is float64, so that a small log-decay is not lost beside a huge one that came before it.
void Chunk::read_rates() {
  std::array<double, chunk_tokens> sums{};
  double sum = 0;
  for (int64_t i = 0; i < size(); ++i) {
    const auto* rates = in_.rates.row<float>(tokens_.begin + i);
    steps_[i] = -rates[head_];
    sum += rates[in_.heads.value_heads + head_];
    sums[i] = sum;
    incoming_[i] = static_cast<float>(sum);
  }
  exponentiate(incoming_.data(), size());
  for (int64_t i = 0; i < size(); ++i) {
    auto* decays = buffers_.decays.row<float>(i);
    for (int64_t j = 0; j < chunk_tokens; ++j) decays[j] = static_cast<float>(sums[i] - sums[j]);
  }
  for (int64_t i = 0; i < size(); ++i) exponentiate(buffers_.decays.row<float>(i), i + 1);
}

void Chunk::prepare(const ReaderBuffers& reader, Tensor vectors) const {
  copy(rows(reader.vectors), key_part(vectors));
  // The first value head that comes to a chunk does this for the others of its key head.
  const Tensor products = square(reader.products.slice(tokens_));
  if (std::exchange(reader.has_products.data<float>()[tokens_.begin], 1.0F) == 0) {
    product(products, rows(reader.vectors), transposed_copy(rows(buffers_.keys.vectors)));
  }
  scale_each_row(rows(reader.decayed), reader.vectors, incoming_.data());
  multiply_values(square(reader.weights), products, buffers_.decays);
}

void Chunk::find_updates(Tensor errors, Tensor state) const {
  copy(errors, value_part(in_.values));
  product(errors, rows(buffers_.keys.decayed), state, -1);
  substitute(errors, rows(buffers_.updates), square(buffers_.keys.weights), steps_.data());
}

void Chunk::write_outputs(Tensor out, Tensor state) const {
  const Tensor outputs = rows(buffers_.values);
  product(outputs, rows(buffers_.queries.decayed), state);
  add_triangular_product(outputs, square(buffers_.queries.weights), rows(buffers_.updates));
  copy(value_part(out), outputs);
}

void Chunk::advance(Tensor state) const {
  product(state, transposed(rows(buffers_.lasting_keys)), rows(buffers_.updates),
          incoming_[size() - 1]);
}

//   dU = (f K) dS' + P^T dO + L^T dE
//   dE = -strengths dU
Tensor Chunk::find_d_errors(Tensor d_state, Tensor d_out) const {
  const Tensor d_updates = as_wide_as(d_state, buffers_.d_updates);
  const Tensor d_errors = as_wide_as(d_state, buffers_.keys.d_reads);
  product(d_updates, rows(buffers_.lasting_keys), d_state);
  if (has_queries()) {
    const Tensor d_outputs = as_wide_as(d_state, buffers_.queries.d_reads);
    copy(d_outputs, value_part(d_out));
    add_triangular_product(d_updates, transposed(square(buffers_.queries.weights)), d_outputs);
  }
  substitute(d_updates, d_errors, transposed(square(buffers_.keys.weights)), steps_.data());
  return d_errors;
}

//   dS = e_last dS' + (e K)^T dE + (e Q)^T dO
void Chunk::retreat(Tensor d_state) const {
  const auto add_reads = [&](const ReaderBuffers& reader, float kept) {
    product(d_state, transposed(rows(reader.decayed)), as_wide_as(d_state, reader.d_reads), kept);
  };
  add_reads(buffers_.keys, incoming_[size() - 1]);
  if (has_queries()) add_reads(buffers_.queries, 1);
}

// Each decay's gradient is taken with respect to its logarithm.
void Chunk::write_gradients(const DeltaTokens& gradients, Tensor errors, Tensor transposed_state,
                            Tensor d_state) const {
  const Tensor updates = rows(buffers_.updates);
  const Tensor d_updates = as_wide_as(d_state, buffers_.d_updates);
  scale_each_row(updates, errors, steps_.data());
  PerToken d_steps{};
  add_row_dots(d_steps.data(), d_updates, errors);
  PerToken strengths{};
  for (int64_t i = 0; i < size(); ++i) {
    gradients.rates.row<float>(tokens_.begin + i)[head_] = -d_steps[i];
    strengths[i] = -steps_[i];
  }
  scale_each_row(d_updates, d_updates, strengths.data());
  copy(value_part(gradients.values), d_updates);

  // Through S' = e_last S + (f K)^T U.
  const Tensor transposed_d_state = buffers_.transposed_state;
  const Tensor d_lasting_keys = rows(buffers_.d_lasting_keys);
  transpose(transposed_d_state, d_state);
  product(d_lasting_keys, updates, transposed_d_state);
  PerToken d_outgoing{};
  add_row_dots(d_outgoing.data(), d_lasting_keys, buffers_.lasting_keys);
  std::array<float, DeltaHeads::largest_dim> overlaps{};
  if (!transposed_state.empty())
    add_row_dots(overlaps.data(), transposed_state, transposed_d_state);
  const double d_throughout =
      incoming_[size() - 1] * std::accumulate(overlaps.begin(), overlaps.end(), 0.0);

  // Through E and O.
  PerToken d_incoming{};
  read_state_backward(buffers_.queries, transposed_state, d_incoming);
  read_state_backward(buffers_.keys, transposed_state, d_incoming);
  const Tensor transposed_updates = transposed_copy(updates);
  clear(buffers_.d_spans);
  read_updates_backward(buffers_.queries, transposed_updates);
  read_updates_backward(buffers_.keys, transposed_updates);
  scale_each_row(rows(buffers_.keys.d_vectors), d_lasting_keys, outgoing_, Write::add);

  write_d_log_decays(gradients.rates, d_incoming, d_outgoing, d_throughout);
  write_d_vectors(gradients.queries, buffers_.queries);
  write_d_vectors(gradients.keys, buffers_.keys);
}

//   d(e Q) = dO S^T
void Chunk::read_state_backward(const ReaderBuffers& reader, Tensor transposed_state,
                                PerToken& d_incoming) const {
  const Tensor d_vectors = rows(reader.d_vectors);
  if (transposed_state.empty()) return clear(d_vectors);
  product(d_vectors, rows(reader.d_reads), transposed_state);
  add_row_dots(d_incoming.data(), d_vectors, reader.decayed);
  scale_each_row(d_vectors, d_vectors, incoming_.data());
}

//   dP = dO U^T,   dQ += (dP * D) K,   dK += (dP * D)^T Q
void Chunk::read_updates_backward(const ReaderBuffers& reader, Tensor transposed_updates) const {
  const Tensor d_weights = square(buffers_.d_weights);
  product(d_weights, rows(reader.d_reads), transposed_updates);
  if (&reader == &buffers_.keys) clear_diagonal(d_weights);
  multiply_values(square(buffers_.d_spans), d_weights, reader.weights, Write::add);
  multiply_values(d_weights, d_weights, buffers_.decays);
  add_triangular_product(rows(reader.d_vectors), d_weights, rows(buffers_.keys.vectors));
  add_triangular_product(rows(buffers_.keys.d_vectors), transposed(d_weights),
                         rows(reader.vectors));
}

// Token t's log-decay is part of e_i for i >= t, of f_j for j < t, and of D_ij for both. Summing
// just those, and not differences of sums, keeps the gradient of a decay near 0 as small as it is.
void Chunk::write_d_log_decays(Tensor d_rates, const PerToken& d_incoming, PerToken d_outgoing,
                               double d_throughout) const {
  double from_state = d_throughout;
  for (int64_t t = size() - 1; t >= 0; --t) {
    from_state += d_incoming[t];
    Floats from_tokens = splat(0);
    for (int64_t at = 0; at < t; at += lanes) {
      const Floats sums = load(&d_outgoing[at]) + load(buffers_.d_spans.row<float>(t) + at);
      store(&d_outgoing[at], sums);
      from_tokens = from_tokens + before(t, at, sums);
    }
    d_rates.row<float>(tokens_.begin + t)[in_.heads.value_heads + head_] =
        static_cast<float>(from_state + hn::GetLane(hn::SumOfLanes(float_tag, from_tokens)));
  }
}

// The value heads of a key head add up their parts in order, and the last rounds the sum.
void Chunk::write_d_vectors(Tensor gradient, const ReaderBuffers& reader) const {
  const Tensor d_vectors = rows(reader.d_vectors);
  if (head_ % group_ != 0) add_values(d_vectors, reader.d_sums.slice(tokens_));
  copy((head_ + 1) % group_ == 0 ? key_part(gradient) : reader.d_sums.slice(tokens_), d_vectors);
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
