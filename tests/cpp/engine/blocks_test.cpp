#include "parallel/blocks.h"

#include <gtest/gtest.h>

#include "engine/draws.h"

namespace longtune {
namespace {

using Counts = std::vector<std::vector<int>>;  // [query][key]

Counts zeros(int64_t tokens) {
  return {static_cast<size_t>(tokens), std::vector<int>(static_cast<size_t>(tokens))};
}

Counts explicit_mask(const std::vector<int64_t>& boundaries, Window window) {
  Counts mask = zeros(boundaries.back());
  for (size_t sample = 0; sample + 1 < boundaries.size(); ++sample) {
    for (int64_t query = boundaries[sample]; query < boundaries[sample + 1]; ++query) {
      for (int64_t key = boundaries[sample]; key <= query; ++key) {
        mask[query][key] = !window || query - key < *window ? 1 : 0;
      }
    }
  }
  return mask;
}

// By flash attention's rule, in which one bounded side makes the other as wide as the keys.
void add_call(Counts& counts, Span queries, Span keys, const Block& block) {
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
    const Window window = draws.up_to(3) == 1 ? Window{} : draws.up_to(30);
    const int64_t tile = draws.up_to(20);
    const Span row{0, boundaries.back()};

    Counts counts = zeros(row.size());
    for (int64_t query = 0; query < divide_up(row.size(), tile); ++query) {
      const Span queries = row.part(query, tile);
      for (int64_t seen = first_key(boundaries, queries.begin, window) / tile; seen <= query;
           ++seen) {
        const auto blocks = blocks_between(boundaries, queries, row.part(seen, tile), window);
        ASSERT_FALSE(blocks.empty()) << "trial " << trial;
        for (const Block& block : blocks) add_block(counts, block);
      }
    }
    ASSERT_EQ(counts, explicit_mask(boundaries, window)) << "trial " << trial;
  }
}

}  // namespace
}  // namespace longtune
