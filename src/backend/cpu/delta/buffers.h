#pragma once

#include <cstdint>

#include "backend/kernels.h"

// The scratch of a delta rule. chunk-inl.h explains the letters.
namespace longtune::cpu {

// Longer chunks spend more on their triangular matrices, and shorter ones on moving the state.
inline constexpr int64_t chunk_tokens = 32;

// Hands out float32 matrices one after another, or only counts them. Each row begins a cache line
// and owns the whole of its last one, so that whole vectors can be read and written.
class Shelf {
 public:
  Shelf() = default;
  explicit Shelf(Tensor scratch);

  Tensor take(int64_t rows, int64_t columns);
  // How large the scratch must be for all that was taken, wherever it lies.
  int64_t values() const;

 private:
  uintptr_t start_ = 0;
  int64_t used_ = 0;
};

// What a chunk's queries need to read the state. Its keys need the same.
struct ReaderBuffers {
  ReaderBuffers(Shelf& shelf, const DeltaHeads& heads, int64_t tokens, Direction direction);

  Tensor vectors;    // Q
  Tensor decayed;    // e Q
  Tensor weights;    // P
  Tensor d_reads;    // dO
  Tensor d_vectors;  // dQ
  // These have a row for each token of the tile, and serve all the value heads of a key head.
  Tensor products;  // Q K^T
  Tensor d_sums;    // dQ of the value heads so far

  Tensor has_products;  // [1, tokens]: not 0 where a chunk begins whose products are known
};

// All that one thread needs for one key head at a time.
struct DeltaBuffers {
  DeltaBuffers(Shelf& shelf, const DeltaHeads& heads, int64_t tokens, Direction direction);

  ReaderBuffers queries;
  ReaderBuffers keys;

  Tensor decays;            // D
  Tensor lasting_keys;      // f K
  Tensor values;            // V, then E; or O
  Tensor updates;           // U
  Tensor d_updates;         // dU
  Tensor d_weights;         // dP or dL
  Tensor d_spans;           // dP * P + dL * L
  Tensor d_lasting_keys;    // d(f K)
  Tensor transposed_chunk;  // K^T or U^T

  Tensor state;
  Tensor d_state;
  Tensor transposed_state;

  // What the backward pass keeps of one value head, while it goes forward through the tile.
  Tensor kept_errors;  // E
  Tensor kept_states;  // S^T before each chunk that does not begin a sample, one below the other
};

// Where each chunk of a tile begins, and where the last one ends.
Tensor take_chunk_edges(Shelf& shelf, int64_t tokens);

// Traits::delta_scratch_values. A key head is one thread's work.
int64_t delta_scratch_values(int threads, const DeltaHeads& heads, int64_t tokens,
                             Direction direction);

}  // namespace longtune::cpu
