#include <cmath>
#include <vector>

#include "kernels/kernel_test.h"

namespace longtune {
namespace {

constexpr Mask bidirectional{};
constexpr Mask causal{.right = 0};
constexpr Mask window(int64_t tokens) { return {.left = tokens - 1, .right = 0}; }

// Attention and its backward, over one block or two.
struct Attention {
  int64_t queries = 0;
  int64_t keys = 0;
  Mask mask;
  int64_t heads = 2;
  int64_t key_heads = 1;
  int64_t head_dim = 16;
  DType dtype = wide;
  // Keys of a further block that every query sees.
  int64_t other_keys = 0;
  // About the size of a score.
  double sharpness = 1;
  double scale = 1 / std::sqrt(head_dim);

  Extent query_shape() const { return {queries, heads * head_dim}; }

  std::vector<AttentionInputs> blocks(Trial& trial) const {
    const Tensor query =
        trial.input(dtype, query_shape(), trial.random(-3 * sharpness, 3 * sharpness));
    const auto block = [&](int64_t tokens, Mask block_mask) {
      const Extent shape{tokens, key_heads * head_dim};
      return AttentionInputs{
          query, trial.input(dtype, shape), trial.input(dtype, shape), head_dim, scale, block_mask};
    };
    std::vector<AttentionInputs> all{block(keys, mask)};
    if (other_keys > 0) all.push_back(block(other_keys, bidirectional));
    return all;
  }

  void operator()(Trial& trial) const {
    const Sum over_keys{keys + other_keys + head_dim, sharpness};
    AttentionOutputs merged{trial.updated(wide, query_shape(), over_keys, constant(0)),
                            trial.updated(wide, {queries, heads}, over_keys, constant(-HUGE_VAL))};
    const std::vector<AttentionInputs> inputs = blocks(trial);
    for (const AttentionInputs& block : inputs) trial.kernels().attention(merged, block);

    // The reference cannot round its own outputs to bfloat16, so both get other, equal ones.
    if (dtype != wide) merged.values = trial.input(dtype, query_shape());
    Sum over_queries = random_walk(queries * heads / key_heads + head_dim);
    over_queries.magnitude *= sharpness * sharpness;
    const Tensor d_values = trial.input(dtype, query_shape());
    const Tensor d_queries = trial.updated(wide, query_shape(), over_keys);
    for (const AttentionInputs& block : inputs) {
      const Extent shape{block.keys.rows(), block.keys.columns()};
      const AttentionGradients gradients{d_queries, trial.updated(wide, shape, over_queries),
                                         trial.updated(wide, shape, over_queries)};
      trial.kernels().attention_backward(gradients, d_values, merged, block);
    }
  }
};

TEST_P(Kernel, AttentionAtAwkwardLengths) {
  for (const int64_t tokens : {1, 2, 63, 64, 65}) {
    for (const Mask& mask : {causal, bidirectional}) check(Attention{tokens, tokens, mask});
  }
}

TEST_P(Kernel, AttentionAcrossCacheBlocks) {
  for (const Mask& mask : {causal, window(300)}) check(Attention{601, 601, mask});
  check(Attention{35, 1100, bidirectional});
  check(Attention{1100, 35, bidirectional});
}

TEST_P(Kernel, AttentionHeadSizesAndTypes) {
  for (const int64_t head_dim : {6, 16, 64, 80, 128, 256}) {
    for (const DType dtype : activation_types) {
      check(Attention{
          .queries = 37, .keys = 67, .mask = causal, .head_dim = head_dim, .dtype = dtype});
    }
  }
}

TEST_P(Kernel, AttentionGroupsHeads) {
  for (const int64_t key_heads : {1, 2, 3, 6}) {
    check(Attention{.queries = 65, .keys = 65, .mask = causal, .heads = 6, .key_heads = key_heads});
  }
}

TEST_P(Kernel, AttentionAtTheEdgeOfAWindow) {
  for (const int64_t size : {2, 17, 64}) {
    for (const int64_t tokens : {size - 1, size, size + 1, 2 * size + 3}) {
      check(Attention{tokens, tokens, window(size)});
    }
  }
  check(Attention{65, 65, window(1)});
  check(Attention{131, 131, {.left = 40, .right = 9}});
}

TEST_P(Kernel, AttentionAlignsUnequalLengthsAtTheirEnds) {
  for (const Mask& mask : {causal, window(20), Mask{.left = 5}}) {
    check(Attention{1, 65, mask});
    check(Attention{63, 131, mask});
  }
  check(Attention{131, 63, {.left = 5}});
  check(Attention{65, 65, {.left = 0}});
  check(Attention{65, 1, bidirectional});
}

TEST_P(Kernel, AttentionStaysWithinSamples) {
  static constexpr std::array boundaries{0, 1, 64, 128, 129, 131, 196, 331};
  for (Mask mask : {causal, bidirectional, window(17)}) {
    mask.boundaries = boundaries;
    check(Attention{boundaries.back(), boundaries.back(), mask});
  }
}

TEST_P(Kernel, AttentionMergesBlocks) {
  for (const DType dtype : activation_types) {
    check(Attention{.queries = 65, .keys = 65, .mask = causal, .dtype = dtype, .other_keys = 63});
  }
}

TEST_P(Kernel, AttentionWithScoresWhoseExponentialsOverflow) {
  check(Attention{.queries = 65, .keys = 65, .mask = causal, .other_keys = 9, .sharpness = 100});
}

TEST_P(Kernel, AttentionWithAnotherScale) {
  check(Attention{.queries = 37, .keys = 67, .mask = causal, .scale = 0.07});
}

struct Decoding {
  std::vector<Span> seen;
  int64_t heads = 2;
  int64_t key_heads = 1;
  int64_t head_dim = 16;
  DType dtype = wide;
  double sharpness = 1;
  double scale = 1 / std::sqrt(head_dim);

  // Rows that no query sees hold NaN, as a cache's may.
  void operator()(Trial& trial) const {
    const int64_t rows = std::ranges::max(seen, {}, &Span::end).end + 1;
    const auto cached = [&] {
      const Values random = trial.random();
      return trial.input(dtype, {rows, key_heads * head_dim}, [&](int64_t row, int64_t column) {
        const auto sees = [&](Span keys) { return keys.holds({row, row + 1}); };
        return std::ranges::any_of(seen, sees) ? random(row, column) : NAN;
      });
    };
    const Extent shape{std::ssize(seen), heads * head_dim};
    const Tensor out = trial.output(dtype, shape, {rows + head_dim, sharpness});
    const Tensor queries = trial.input(dtype, shape, trial.random(-3 * sharpness, 3 * sharpness));
    trial.kernels().decode_attention(out, {queries, cached(), cached(), head_dim, scale}, seen);
  }
};

TEST_P(Kernel, DecodingAtAwkwardLengths) {
  check(Decoding{{{0, 1}, {2, 65}, {70, 134}, {140, 205}}});
  check(Decoding{{{1, 1100}, {1101, 1104}}});
  check(Decoding{.seen = {{3, 300}}, .sharpness = 100});
}

TEST_P(Kernel, DecodingHeadsAndTypes) {
  for (const int64_t head_dim : {6, 64, 80, 256}) {
    for (const DType dtype : activation_types) check(Decoding{{{1, 140}}, 4, 2, head_dim, dtype});
  }
  check(Decoding{{{0, 9}, {9, 30}}, 11, 1});
  check(Decoding{{{0, 9}, {9, 30}}, 3, 3});
  check(Decoding{.seen = {{1, 140}}, .scale = 0.07});
}

TEST_P(Kernel, DecodingManySequences) {
  Decoding many{.heads = 1};
  for (int64_t sequence = 0; sequence < 67; ++sequence) {
    many.seen.push_back({3 * sequence, 3 * sequence + 1 + sequence % 3});
  }
  check(many);
}

TEST_P(Kernel, ScatteringRowsLeavesTheOthers) {
  for (const Extent shape : awkward_shapes) {
    for (const DType dtype : activation_types) {
      check([&](Trial& trial) {
        const Tensor table = trial.updated(dtype, {2 * shape.rows, shape.columns}, exact);
        const auto from_the_end = [&](int64_t row) { return 2 * (shape.rows - row) - 1; };
        trial.kernels().scatter_rows(table, trial.input(dtype, shape),
                                     trial.indices(shape.rows, from_the_end));
      });
    }
  }
}

}  // namespace
}  // namespace longtune
