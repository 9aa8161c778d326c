#include "backend/attention_calls.h"
#include "backend/rehearsal.h"
#include "backend/torch/torch_backend.h"
#include "backend/trial/cases.h"
#include "cuda/on_stand_in.h"

namespace longtune {
namespace {

// The self-test's table has more cases.
class MatmulAttention : public OnStandIn {
 protected:
  static AttentionCase capped(int64_t queries, int64_t keys, Mask mask) {
    return {.queries = queries,
            .keys = keys,
            .mask = mask,
            .head_dim = 8,
            .dtype = DType::bfloat16,
            .soft_cap = 1.5};
  }

  void check(const AttentionCase& block) {
    const Case run = [&](Trial& trial) {
      trial.use_gpu_bounds();
      block(trial);
    };
    Results expected = run_case(*reference_, Trial::Form::reference, run);
    // Flash attention's gradients need a wider bound, which could hide a fault in these.
    for (Trial::Result& result : expected) {
      if (result.sum.narrow_roundings > 0) result.sum = through_bfloat16;
    }
    EXPECT_EQ(first_fault(run_case(*gpu_, Trial::Form::contiguous, run), expected), "")
        << block.queries << " queries, " << block.keys << " keys";
    EXPECT_EQ(stand_in::readings().flash_calls, 0);
  }

  std::unique_ptr<Backend> reference_ = make_torch_backend(1);
  std::unique_ptr<Backend> gpu_ = stand_in::make_backend();
  Memory workspace_ = lend_workspace(*gpu_);
};

TEST_F(MatmulAttention, UnderEveryKindOfMask) {
  constexpr std::array boundaries{0, 1, 20, 20, 21, 23, 35};
  for (Mask mask : {Mask{}, Mask{.right = 0}, Mask{.left = 4, .right = 0}, Mask{.left = 5},
                    Mask{.left = 7, .right = 3}}) {
    check(capped(1, 1, mask));
    check(capped(9, 33, mask));
    mask.boundaries = boundaries;
    check(capped(boundaries.back(), boundaries.back(), mask));
  }
  check(capped(33, 9, {.left = 5}));
}

TEST_F(MatmulAttention, WithOneQueryForEachKeyHead) {
  AttentionCase block = capped(1, 5, {});
  block.key_heads = block.heads;
  check(block);
}

TEST_F(MatmulAttention, TakesExactlyThePlannedScratch) {
  constexpr int64_t tile = 21;
  const AttentionCase block = capped(tile, tile, {.right = 0});
  check(block);
  const HeadShape shape{block.heads, block.key_heads, block.head_dim, block.dtype, true};
  EXPECT_EQ(
      stand_in::readings().peak_temporary_bytes,
      gpu_->traits().temporary_bytes({.shapes = {{shape}}, .tile_tokens = tile, .learns = true}));
}

TEST_F(MatmulAttention, HasAPlainForm) {
  ASSERT_TRUE(gpu_->stop_fusing("matmul_attention"));
  check(capped(9, 33, {.right = 0}));
  EXPECT_TRUE(stand_in::readings().launched.empty());
  EXPECT_FALSE(gpu_->traits().attention_for({2, 1, 512, DType::bfloat16})->by_matmuls);
}

using SlowMatmulAttention = MatmulAttention;

// The second sample shares a step of queries with the first, and sees none of its first keys.
TEST_F(SlowMatmulAttention, AfterASampleOfSeveralStepsOfKeys) {
  constexpr int32_t tokens = MatmulSteps::most_keys + 20;
  constexpr std::array boundaries{0, tokens - 9, tokens};
  AttentionCase block = capped(tokens, tokens, {.right = 0, .boundaries = boundaries});
  block.heads = 1;
  check(block);
}

// Of a dry run of Gemma 4's full layers over one tile.
Tally cost_of_wide_heads(Mask mask, int64_t head_dim = 512) {
  constexpr int64_t tile = 8192;
  const auto heads = [&](int64_t count, DType dtype) {
    return Tensor{Space::device, 0, dtype, tile, count * head_dim};
  };
  const Tensor keys = heads(4, DType::bfloat16);
  Rehearsal rehearsal{cuda_traits()};
  rehearsal.kernels().attention(
      {heads(32, DType::float32), {Space::device, 0, DType::float32, tile, 32}},
      {heads(32, DType::bfloat16), keys, keys, head_dim, 1, mask});
  return rehearsal.tally();
}

TEST(MatmulAttentionCost, CountsTheScoresButNotThoseOfHiddenBlocks) {
  const Tally full = cost_of_wide_heads({});
  EXPECT_GT(full.kernel_bytes, 12.0 * 32 * 8192 * 8192);
  EXPECT_EQ(full.gemm_operations, 2 * cost_of_wide_heads({}, 256).attention_operations);
  EXPECT_LT(cost_of_wide_heads({.right = 0}).gemm_operations, 0.52 * full.gemm_operations);
  EXPECT_LT(cost_of_wide_heads({.left = 255, .right = 0}).gemm_operations,
            0.07 * full.gemm_operations);
}

}  // namespace
}  // namespace longtune
