#include <cmath>
#include <numeric>

#include "backend/torch/torch_backend.h"
#include "backend/traits.h"
#include "backend/trial/trial.h"
#include "cuda/on_stand_in.h"

namespace longtune {
namespace {

// One block, forward and backward, in the types of a run.
struct FlashBlock {
  int64_t queries = 0;
  int64_t keys = 0;
  Mask mask;
  int64_t key_heads = 2;
  int64_t head_dim = 16;
  double scale_gain = 1;  // over the usual scale

  static constexpr int64_t heads = 4;

  void operator()(Trial& trial) const {
    const Extent by_query{queries, heads * head_dim};
    const Extent by_key{keys, key_heads * head_dim};
    const auto narrow = [&](Extent shape) { return trial.input(DType::bfloat16, shape); };
    const AttentionInputs block{trial.input(DType::bfloat16, by_query, trial.random(-3, 3)),
                                narrow(by_key),
                                narrow(by_key),
                                head_dim,
                                scale_gain / std::sqrt(head_dim),
                                mask};

    // Flash attention rounds the probabilities and then its output.
    AttentionOutputs merged{
        trial.updated(DType::float32, by_query, {keys, 1, 2}, constant(0)),
        trial.updated(DType::float32, {queries, heads}, {keys + head_dim}, constant(-HUGE_VAL))};
    trial.kernels().attention(merged, block);

    // Here it rounds the terms, each head's sum, and the sum over a group of heads. The reference
    // cannot round its own outputs to bfloat16, so both get other, equal ones.
    merged.values = narrow(by_query);
    const Sum over_keys{keys, 1, 2};
    const Sum over_queries{queries * heads, std::sqrt(heads * divide_up(queries, keys)), 3};
    trial.kernels().attention_backward({trial.updated(DType::float32, by_query, over_keys),
                                        trial.updated(DType::float32, by_key, over_queries),
                                        trial.updated(DType::float32, by_key, over_queries)},
                                       narrow(by_query), merged, block);
  }
};

class Flash : public OnStandIn {
 protected:
  static constexpr Mask bidirectional{};
  static constexpr Mask causal{.right = 0};
  static constexpr Mask window{.left = 16, .right = 0};

  void check(const FlashBlock& block, int64_t calls_each_way = 1) {
    const int64_t calls = stand_in::readings().flash_calls;
    EXPECT_EQ(first_fault(run_case(*gpu_, Trial::Form::contiguous, block),
                          run_case(*reference_, Trial::Form::reference, block)),
              "")
        << block.queries << " queries, " << block.keys << " keys, " << block.mask.left.value_or(-1)
        << " to the left, " << block.mask.right.value_or(-1) << " to the right";
    EXPECT_EQ(stand_in::readings().flash_calls - calls, 2 * calls_each_way);
  }

  std::unique_ptr<Backend> reference_ = make_torch_backend(1);
  std::unique_ptr<Backend> gpu_ = stand_in::make_backend();
  Memory workspace_ = lend_workspace(*gpu_);
};

TEST_F(Flash, AtAwkwardLengths) {
  for (const int64_t tokens : {1, 2, 17, 18, 65}) {
    for (const Mask& mask : {causal, bidirectional, window}) check({tokens, tokens, mask});
  }
}

TEST_F(Flash, WithUnequalLengths) {
  for (const Mask& mask : {causal, bidirectional, window, Mask{.left = 5}, Mask{.right = 5}}) {
    check({1, 65, mask});
    check({31, 65, mask});
  }
  check({65, 1, bidirectional});
  check({65, 31, bidirectional});
}

// Flash attention takes the open side to be as wide as the most keys that it is told of.
TEST_F(Flash, WithOneSideOfAWindowAndMoreQueriesThanKeys) { check({65, 9, {.left = 5}}); }

TEST_F(Flash, WithAnyGroupsAndHeadSizes) {
  for (const int64_t key_heads : {1, 4}) {
    for (const int64_t head_dim : {8, 80, 256}) check({9, 19, causal, key_heads, head_dim});
  }
}

TEST_F(Flash, WithAnotherScale) {
  check({.queries = 31, .keys = 65, .mask = causal, .scale_gain = 0.3});
}

TEST_F(Flash, StaysWithinSamples) {
  constexpr std::array some{0, 1, 40, 41, 43, 70};
  std::array<int32_t, flash_samples_a_call + 2> single_tokens{};
  std::iota(single_tokens.begin(), single_tokens.end(), 0);
  for (Mask mask : {causal, bidirectional, window}) {
    mask.boundaries = some;
    check({some.back(), some.back(), mask});
    mask.boundaries = single_tokens;
    check({single_tokens.back(), single_tokens.back(), mask}, 2);
  }
}

}  // namespace
}  // namespace longtune
