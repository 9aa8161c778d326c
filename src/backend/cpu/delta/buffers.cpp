#include "backend/cpu/delta/buffers.h"

#include <algorithm>

namespace longtune::cpu {
namespace {

constexpr int64_t line_bytes = 64;
constexpr int64_t line_values = line_bytes / size_of(DType::float32);

// The map goes back through the chunks with a square matrix in the place of the state's gradient.
int64_t widest_dim(const DeltaHeads& heads) { return std::max(heads.key_dim, heads.value_dim); }

}  // namespace

Shelf::Shelf(Tensor scratch)
    : start_((scratch.address() + line_bytes - 1) / line_bytes * line_bytes) {}

Tensor Shelf::take(int64_t rows, int64_t columns) {
  // Rows that are a large power of two apart would crowd into a few sets of the cache.
  const int64_t lines = divide_up(columns, line_values);
  const int64_t stride = (lines % 4 == 0 ? lines + 1 : lines) * line_values;
  const uintptr_t address = start_ + static_cast<uintptr_t>(used_) * sizeof(float);
  used_ += rows * stride;
  return Tensor{Space::device, address, DType::float32, rows, stride}.slice_columns({0, columns});
}

int64_t Shelf::values() const { return used_ + line_values; }

ReaderBuffers::ReaderBuffers(Shelf& shelf, const DeltaHeads& heads, int64_t tokens,
                             Direction direction)
    : vectors(shelf.take(chunk_tokens, heads.key_dim)),
      decayed(shelf.take(chunk_tokens, heads.key_dim)),
      weights(shelf.take(chunk_tokens, chunk_tokens)),
      d_reads(shelf.take(chunk_tokens, widest_dim(heads))),
      d_vectors(shelf.take(chunk_tokens, heads.key_dim)),
      products(shelf.take(tokens, chunk_tokens)),
      has_products(shelf.take(1, tokens)) {
  if (direction == Direction::backward && heads.value_heads > heads.key_heads) {
    d_sums = shelf.take(tokens, heads.key_dim);
  }
}

DeltaBuffers::DeltaBuffers(Shelf& shelf, const DeltaHeads& heads, int64_t tokens,
                           Direction direction)
    : queries(shelf, heads, tokens, direction),
      keys(shelf, heads, tokens, direction),
      decays(shelf.take(chunk_tokens, chunk_tokens)),
      lasting_keys(shelf.take(chunk_tokens, heads.key_dim)),
      values(shelf.take(chunk_tokens, heads.value_dim)),
      updates(shelf.take(chunk_tokens, heads.value_dim)),
      d_updates(shelf.take(chunk_tokens, widest_dim(heads))),
      d_weights(shelf.take(chunk_tokens, chunk_tokens)),
      d_spans(shelf.take(chunk_tokens, chunk_tokens)),
      d_lasting_keys(shelf.take(chunk_tokens, heads.key_dim)),
      transposed_chunk(shelf.take(widest_dim(heads), chunk_tokens)),
      state(shelf.take(heads.key_dim, heads.value_dim)),
      d_state(shelf.take(heads.key_dim, widest_dim(heads))),
      transposed_state(shelf.take(heads.value_dim, heads.key_dim)) {
  if (direction == Direction::backward) {
    kept_errors = shelf.take(tokens, heads.value_dim);
    kept_states = shelf.take(divide_up(tokens, chunk_tokens) * heads.value_dim, heads.key_dim);
  }
}

Tensor take_chunk_edges(Shelf& shelf, int64_t tokens) {
  return shelf.take(1, tokens + 1).as(DType::int32);
}

int64_t delta_scratch_values(int threads, const DeltaHeads& heads, int64_t tokens,
                             Direction direction) {
  Shelf shelf;
  take_chunk_edges(shelf, tokens);
  for (int64_t thread = 0; thread < std::min<int64_t>(threads, heads.key_heads); ++thread) {
    [[maybe_unused]] const DeltaBuffers counted{shelf, heads, tokens, direction};
  }
  return shelf.values();
}

}  // namespace longtune::cpu
