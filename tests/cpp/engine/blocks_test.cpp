#include "parallel/blocks.h"

#include <gtest/gtest.h>

#include "batch/zigzag.h"
#include "engine/draws.h"

namespace longtune {
namespace {

using Counts = std::vector<std::vector<int>>;  // [query][key]

Counts zeros(int64_t tokens) {
  return {static_cast<size_t>(tokens), std::vector<int>(static_cast<size_t>(tokens))};
}

Counts explicit_mask(const std::vector<int64_t>& boundaries, Reach reach) {
  Counts mask = zeros(boundaries.back());
  for (size_t sample = 0; sample + 1 < boundaries.size(); ++sample) {
    for (int64_t query = boundaries[sample]; query < boundaries[sample + 1]; ++query) {
      for (int64_t key = boundaries[sample]; key < boundaries[sample + 1]; ++key) {
        const bool near = !reach.window || std::abs(query - key) < *reach.window;
        mask[query][key] = near && (key <= query || reach.bidirectional) ? 1 : 0;
      }
    }
  }
  return mask;
}

// By flash attention's rule, in which one bounded side makes the other as wide as the keys.
void add_call(Counts& counts, Span queries, Span keys, const Block& block) {
  ASSERT_GE(std::min(block.left.value_or(0), block.right.value_or(0)), 0);
  const bool masked = block.left || block.right;
  const int64_t unbounded = masked ? keys.size() : queries.size() + keys.size();
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    const int64_t aligned = query + keys.end - queries.end;
    const Span seen = keys.overlap(
        {aligned - block.left.value_or(unbounded), aligned + block.right.value_or(unbounded) + 1});
    ASSERT_FALSE(seen.empty());
    for (int64_t key = seen.begin; key < seen.end; ++key) ++counts[query][key];
  }
}

void add_block(Counts& counts, const Block& block) {
  if (block.boundaries.empty()) return add_call(counts, block.queries, block.keys, block);
  for (size_t sample = 0; sample + 1 < block.boundaries.size(); ++sample) {
    const Span tokens =
        Span{block.boundaries[sample], block.boundaries[sample + 1]}.shifted(block.queries.begin);
    add_call(counts, tokens, tokens, block);
  }
}

TEST(Blocks, CoverTheExplicitMaskExactlyOnce) {
  Draws draws;
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<int64_t> boundaries{0};
    for (int64_t samples = draws.up_to(5); samples > 0; --samples) {
      boundaries.push_back(boundaries.back() + draws.up_to(draws.up_to(2) == 1 ? 4 : 40));
    }
    const Reach reach{draws.up_to(3) == 1 ? Window{} : draws.up_to(30), draws.below(2) == 0};
    const PackedMask mask{boundaries, reach};
    const Layout layout{.tile_tokens = draws.up_to(20), .mesh = {1, draws.up_to(7), 1}};
    const Zigzag zigzag{boundaries.back(), layout};
    std::vector<Span> tiles;
    for (int64_t round = 0; round < zigzag.rounds().end; ++round) {
      for (int64_t rank = 0; rank < layout.mesh.context; ++rank) {
        tiles.push_back(zigzag.tile(rank, round));
        ASSERT_LE(tiles.back().size(), layout.tile_tokens);
        ASSERT_EQ(zigzag.held(rank, {round, round + 1}).size(), tiles.back().size());
      }
    }

    Counts counts = zeros(boundaries.back());
    for (const Span queries : tiles) {
      for (const Span keys : tiles) {
        for (const Block& block : mask.blocks_between(queries, keys)) add_block(counts, block);
      }
    }
    ASSERT_EQ(counts, explicit_mask(boundaries, reach)) << "trial " << trial;
  }
}

}  // namespace
}  // namespace longtune
