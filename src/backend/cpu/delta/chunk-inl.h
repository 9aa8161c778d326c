#if defined(LONGTUNE_CPU_DELTA_CHUNK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGTUNE_CPU_DELTA_CHUNK_INL_H
#undef LONGTUNE_CPU_DELTA_CHUNK_INL_H
#else
#define LONGTUNE_CPU_DELTA_CHUNK_INL_H
#endif

#include <array>

#include "backend/cpu/delta/buffers.h"
#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {

// A head's columns, in a tensor whose heads lie side by side.
inline Tensor head_columns(Tensor all, int64_t head, int64_t dim) {
  return all.slice_columns(Span{0, dim}.shifted(head * dim));
}

// A head's matrix, in a tensor whose heads lie one below the other.
inline Tensor head_rows(Tensor all, int64_t head, int64_t dim) {
  return all.slice(Span{0, dim}.shifted(head * dim));
}

// One value head's rule over a few tokens of one sample, as matrix products. The tokens are the
// rows of Q, K and V, and S is the state before them. A vector before a matrix scales its rows, and
// * multiplies value by value. With G_i the sum of the log-decays up to and including token i:
//
//   e_i = exp(G_i)               what is left of S at token i
//   D_ij = exp(G_i - G_j)        what is left there of token j's update; 0 for j > i
//   f_j = D_last,j
//   P = Q K^T * D
//   L = K K^T * D, without the diagonal
//
//   E = (e K) S + L U - V        the error in the value that each key recalls
//   U = -strengths E             the update that corrects it
//   O = (e Q) S + P U
//   S' = e_last S + (f K)^T U
//
// E and U define each other, but a row of E needs only earlier rows of U. So queries and keys read
// the state in the same way, and their gradients have one form too.
class Chunk {
 public:
  // Without queries in `in`, a chunk has no outputs.
  Chunk(const DeltaBuffers& buffers, const DeltaInputs& in, int64_t head, Span tokens);

  // Finds U, and assigns E to `errors`.
  void find_updates(Tensor errors, Tensor state) const;
  // These two need U. `out` is that of the whole tile.
  void write_outputs(Tensor out, Tensor state) const;
  void advance(Tensor state) const;

  // Finds dU and dE from dS' and the tile's d_out, and returns dE, which is -dV.
  Tensor find_d_errors(Tensor d_state, Tensor d_out) const;
  // These two need dU and dE. The first takes E, S^T and dS', where an empty S^T means 0. The
  // second turns dS' into dS.
  void write_gradients(const DeltaTokens& gradients, Tensor errors, Tensor transposed_state,
                       Tensor d_state) const;
  void retreat(Tensor d_state) const;

  // The chunk's part of a tensor that is shaped as the tile's values, or as its keys.
  Tensor value_part(Tensor all) const;
  Tensor key_part(Tensor all) const;

 private:
  using PerToken = std::array<float, chunk_tokens>;

  int64_t size() const { return tokens_.size(); }
  bool has_queries() const { return !in_.queries.empty(); }
  Tensor rows(Tensor buffer) const { return buffer.first(size()); }
  Tensor square(Tensor buffer) const { return rows(buffer).slice_columns({0, size()}); }
  // For a buffer of gradients, which may be wider than they are.
  Tensor as_wide_as(Tensor d_state, Tensor buffer) const {
    return rows(buffer).slice_columns({0, d_state.columns()});
  }
  Tensor transposed_copy(Tensor matrix) const;

  void read_rates();
  void prepare(const ReaderBuffers& reader, Tensor vectors) const;
  void read_state_backward(const ReaderBuffers& reader, Tensor transposed_state,
                           PerToken& d_incoming) const;
  void read_updates_backward(const ReaderBuffers& reader, Tensor transposed_updates) const;
  void write_d_log_decays(Tensor d_rates, const PerToken& d_incoming, PerToken d_outgoing,
                          double d_throughout) const;
  void write_d_vectors(Tensor gradient, const ReaderBuffers& reader) const;

  const DeltaBuffers& buffers_;
  const DeltaInputs& in_;
  int64_t head_;
  int64_t group_;  // value heads for each key head
  Span tokens_;
  PerToken steps_{};       // -strengths
  PerToken incoming_{};    // e
  const float* outgoing_;  // f
};

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
