#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/traits.h"

namespace longtune {
namespace {

constexpr HeadShape small_heads{8, 2, 64, DType::bfloat16};
constexpr HeadShape large_heads{8, 2, 256, DType::bfloat16};

int64_t temporaries_of(const Traits& traits, std::vector<HeadShape> heads) {
  return traits.temporary_bytes({.shapes = {std::move(heads)}, .tile_tokens = 512, .learns = true});
}

TEST(Temporaries, AreThoseOfTheLayerThatTakesMost) {
  const int64_t most = temporaries_of(cuda_traits(), {large_heads});
  EXPECT_LT(temporaries_of(cuda_traits(), {small_heads}), most);
  EXPECT_EQ(temporaries_of(cuda_traits(), {small_heads, large_heads}), most);
  EXPECT_EQ(temporaries_of(cpu_traits(1), {small_heads, large_heads}), 0);
}

TEST(Temporaries, AreThoseOfTheFirstImplementationThatSupportsTheHeads) {
  for (const HeadShape shape :
       {HeadShape{8, 2, 20, DType::bfloat16}, HeadShape{8, 2, 64, DType::float32}}) {
    EXPECT_FALSE(flash_attention.supports(shape));
    EXPECT_EQ(temporaries_of(cuda_traits(), {shape}),
              temporaries_of({.attention = {plain_attention}}, {shape}));
  }
}

TEST(Temporaries, OfHeadsThatFlashAttentionLacksDoNotGrowWithTheTile) {
  const Traits traits = cuda_traits(hopper_capability);
  for (const HeadShape shape :
       {HeadShape{32, 4, 512, DType::bfloat16}, HeadShape{32, 16, 128, DType::bfloat16, true}}) {
    EXPECT_FALSE(flash_attention_3.supports(shape) || cudnn_attention.supports(shape));
    const auto with_tiles_of = [&](int64_t tokens) {
      return traits.temporary_bytes({.shapes = {{shape}}, .tile_tokens = tokens, .learns = true});
    };
    EXPECT_EQ(with_tiles_of(2048), with_tiles_of(131'072));
    EXPECT_LT(with_tiles_of(2048), 256 << 20);
  }
}

}  // namespace
}  // namespace longtune
