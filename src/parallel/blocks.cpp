#include "parallel/blocks.h"

#include <algorithm>

namespace longtune {
namespace {

// A tile's attention to itself. This is the only call that can hold several samples.
Block diagonal(std::span<const int64_t> boundaries, Span tile, Reach reach) {
  Block block{tile, tile};
  if (reach.window && *reach.window < tile.size()) block.left = *reach.window - 1;
  block.right = reach.bidirectional ? block.left : 0;
  const auto first = std::upper_bound(boundaries.begin(), boundaries.end(), tile.begin);
  const auto last = std::lower_bound(boundaries.begin(), boundaries.end(), tile.end);
  if (first == last) return block;
  block.boundaries.push_back(0);
  for (auto inner = first; inner != last; ++inner) {
    block.boundaries.push_back(static_cast<int32_t>(*inner - tile.begin));
  }
  block.boundaries.push_back(static_cast<int32_t>(tile.size()));
  return block;
}

// Queries that see every key get one call, and those that the window cuts get another. Flash
// attention masks wrongly when a call with a window has more queries than keys, and this split
// avoids such calls.
std::vector<Block> through_window(Span queries, Span keys, int64_t window) {
  Block whole{queries.overlap({keys.end - window, keys.begin + window}), keys};
  Block cut{{}, keys};
  if (keys.begin < queries.begin) {
    cut.queries = queries.overlap({keys.begin + window, keys.end + window - 1});
    cut.keys.begin = cut.queries.begin - window + 1;
    cut.left = window - 1 - (cut.queries.end - keys.end);
  } else {
    cut.queries = queries.overlap({keys.begin - window + 1, keys.end - window});
    cut.keys.end = cut.queries.end + window - 1;
    cut.right = 0;
  }
  std::vector<Block> blocks{whole, cut};
  std::erase_if(blocks, [](const Block& block) { return block.queries.empty(); });
  return blocks;
}

}  // namespace

Span PackedMask::sample_around(int64_t token) const {
  const auto end = std::upper_bound(boundaries.begin(), boundaries.end(), token);
  return {*(end - 1), *end};
}

Span PackedMask::seen_by(Span queries) const {
  if (queries.empty()) return {};
  const Span seen{sample_around(queries.begin).begin,
                  reach.bidirectional ? sample_around(queries.end - 1).end : queries.end};
  if (!reach.window) return seen;
  return seen.overlap({queries.begin - *reach.window + 1, queries.end + *reach.window - 1});
}

std::vector<Block> PackedMask::blocks_between(Span queries, Span keys) const {
  if (seen_by(queries).overlap(keys).empty()) return {};
  if (queries == keys) return {diagonal(boundaries, queries, reach)};

  // Two tiles share at most one sample: that of the query which is nearest to the keys.
  const Span sample = sample_around(keys.begin < queries.begin ? queries.begin : queries.end - 1);
  queries = queries.overlap(sample);
  keys = keys.overlap(sample);
  if (reach.window) return through_window(queries, keys, *reach.window);
  return {{queries, keys}};
}

}  // namespace longtune
