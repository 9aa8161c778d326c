#include "kernels/kernel_test.h"

namespace longtune {
namespace {

constexpr Mask bidirectional{};
constexpr Mask causal{.right = 0};
constexpr Mask window(int64_t tokens) { return {.left = tokens - 1, .right = 0}; }

TEST_P(Kernel, AttentionAtAwkwardLengths) {
  for (const int64_t tokens : {1, 2, 63, 64, 65}) {
    for (const Mask& mask : {causal, bidirectional}) check(AttentionCase{tokens, tokens, mask});
  }
}

TEST_P(Kernel, AttentionAcrossCacheBlocks) {
  for (const Mask& mask : {causal, window(300)}) check(AttentionCase{601, 601, mask});
  check(AttentionCase{35, 1100, bidirectional});
  check(AttentionCase{1100, 35, bidirectional});
}

TEST_P(Kernel, AttentionHeadSizesAndTypes) {
  for (const int64_t head_dim : {6, 16, 64, 80, 128, 256, 258, 512}) {
    for (const DType dtype : activation_types) {
      check(AttentionCase{
          .queries = 37, .keys = 67, .mask = causal, .head_dim = head_dim, .dtype = dtype});
    }
  }
}

TEST_P(Kernel, AttentionGroupsHeads) {
  for (const int64_t key_heads : {1, 2, 3, 6}) {
    check(AttentionCase{
        .queries = 65, .keys = 65, .mask = causal, .heads = 6, .key_heads = key_heads});
  }
}

TEST_P(Kernel, AttentionAtTheEdgeOfAWindow) {
  for (const int64_t size : {2, 17, 64}) {
    for (const int64_t tokens : {size - 1, size, size + 1, 2 * size + 3}) {
      check(AttentionCase{tokens, tokens, window(size)});
    }
  }
  check(AttentionCase{65, 65, window(1)});
  check(AttentionCase{131, 131, {.left = 40, .right = 9}});
}

TEST_P(Kernel, AttentionAlignsUnequalLengthsAtTheirEnds) {
  for (const Mask& mask : {causal, window(20), Mask{.left = 5}}) {
    check(AttentionCase{1, 65, mask});
    check(AttentionCase{63, 131, mask});
  }
  check(AttentionCase{131, 63, {.left = 5}});
  check(AttentionCase{65, 65, {.left = 0}});
  check(AttentionCase{65, 1, bidirectional});
}

TEST_P(Kernel, AttentionStaysWithinSamples) {
  static constexpr std::array boundaries{0, 1, 64, 128, 129, 131, 196, 331};
  for (Mask mask : {causal, bidirectional, window(17)}) {
    mask.boundaries = boundaries;
    check(AttentionCase{boundaries.back(), boundaries.back(), mask});
  }
}

TEST_P(Kernel, AttentionMergesBlocks) {
  for (const DType dtype : activation_types) {
    check(
        AttentionCase{.queries = 65, .keys = 65, .mask = causal, .dtype = dtype, .other_keys = 63});
  }
}

TEST_P(Kernel, AttentionWithScoresWhoseExponentialsOverflow) {
  check(
      AttentionCase{.queries = 65, .keys = 65, .mask = causal, .other_keys = 9, .sharpness = 100});
}

TEST_P(Kernel, AttentionWithAnotherScale) {
  check(AttentionCase{.queries = 37, .keys = 67, .mask = causal, .scale = 0.07});
}

TEST_P(Kernel, AttentionWithASoftCap) {
  for (const double cap : {0.5, 50.0}) {
    check(AttentionCase{
        .queries = 37, .keys = 67, .mask = window(40), .other_keys = 9, .soft_cap = cap});
    check(DecodingCase{.seen = {{1, 140}}, .soft_cap = cap});
  }
  check(AttentionCase{.queries = 9, .keys = 9, .mask = causal, .sharpness = 100, .soft_cap = 50});
}

TEST_P(Kernel, DecodingAtAwkwardLengths) {
  check(DecodingCase{{{0, 1}, {2, 65}, {70, 134}, {140, 205}}});
  check(DecodingCase{{{1, 1100}, {1101, 1104}}});
  check(DecodingCase{.seen = {{3, 300}}, .sharpness = 100});
}

TEST_P(Kernel, DecodingHeadsAndTypes) {
  for (const int64_t head_dim : {6, 64, 80, 256, 512}) {
    for (const DType dtype : activation_types)
      check(DecodingCase{{{1, 140}}, 4, 2, head_dim, dtype});
  }
  check(DecodingCase{{{0, 9}, {9, 30}}, 11, 1});
  check(DecodingCase{{{0, 9}, {9, 30}}, 3, 3});
  check(DecodingCase{.seen = {{1, 140}}, .scale = 0.07});
}

TEST_P(Kernel, DecodingManySequences) {
  DecodingCase many{.heads = 1};
  for (int64_t sequence = 0; sequence < 67; ++sequence) {
    many.seen.push_back({3 * sequence, 3 * sequence + 1 + sequence % 3});
  }
  check(many);
}

}  // namespace
}  // namespace longtune
