#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/traits.h"

namespace longtune {

// Neither end of the span moves back from one query to the next.
Span keys_seen_by(const AttentionInputs& block, int64_t query);

// From the first key that any of these queries sees to the last.
inline Span keys_seen(const AttentionInputs& block, Span queries) {
  return {keys_seen_by(block, queries.begin).begin, keys_seen_by(block, queries.end - 1).end};
}

// A square block that cuDNN computes. It builds a graph for each, which takes as long as a hundred
// blocks do, so there are only a few.
struct FixedShape {
  HeadShape heads;
  int64_t side = 0;
  bool causal = false;
};

// The sides of fixed shapes are multiples of this.
int64_t step_between_sides(int64_t tile_tokens);

// The sides worth having for tiles of at most this size, the largest first. A sequence of several
// tiles has tiles of at least half that size, so each is less than a step longer than some side.
std::vector<int64_t> fixed_sides(int64_t tile_tokens);

// One call of a library's attention. Its spans count rows of the block, as its mask's boundaries
// do.
struct AttentionCall {
  Span queries;
  Span keys;
  Mask mask;
  bool fixed = false;  // It has one of the fixed shapes.
  // Whether an earlier call had these too.
  bool repeats_queries = false;
  bool repeats_keys = false;
};

// The calls that make up a block. Each sample gives its first rows to the largest fixed shape that
// it holds, and the strips below and beside that square are calls of any size. Samples that hold
// none share calls.
std::vector<AttentionCall> calls_for(const AttentionInputs& block,
                                     std::span<const FixedShape> shapes);

// What attention by matmuls works in. Each has a row for every head of a step's queries.
struct MatmulScratch {
  Tensor queries;
  Tensor sums;        // the outputs over one step of keys, or the queries' gradients
  Tensor statistics;  // one column: the log-sum-exp, or the mean of the weights' gradients
  Tensor scores;
  Tensor weights;  // the softmax of the scores
  // The forward pass has none of these.
  Tensor d_values;
  Tensor d_weights;
  Tensor d_scores;
};

// How many queries and keys attention by matmuls takes at once. Their scores are 2^24 at most,
// whatever the tile. That is enough for a matmul to outlast its launch on an H100.
struct MatmulSteps {
  static constexpr int64_t most_queries = 512;
  static constexpr int64_t most_rows = 8192;  // queries times heads
  static constexpr int64_t most_keys = 2048;
  static constexpr int64_t key_multiple = 8;  // for cuBLAS's aligned kernels

  // For a block of so many queries and keys.
  MatmulSteps(const HeadShape& heads, int64_t all_queries, int64_t all_keys);

  // The keys that these queries see, and if the block has them, as many more as make a multiple.
  static Span keys_for(const AttentionInputs& block, Span queries);

  // Both the plan and the kernel get their sizes from this.
  MatmulScratch scratch(
      Direction direction,
      const std::function<Tensor(DType, int64_t rows, int64_t columns)>& take) const;

  HeadShape shape;
  int64_t queries;
  int64_t keys;
};

}  // namespace longtune
