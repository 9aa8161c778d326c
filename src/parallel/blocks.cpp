#include "parallel/blocks.h"

#include <algorithm>

namespace longtune {
namespace {

Span sample_around(std::span<const int64_t> boundaries, int64_t token) {
  const auto end = std::upper_bound(boundaries.begin(), boundaries.end(), token);
  return {*(end - 1), *end};
}

// Only here can a call hold several samples.
Block diagonal(std::span<const int64_t> boundaries, Span tile, Window window) {
  Block block{tile, tile, {}, 0, {}};
  if (window && *window < tile.size()) block.left = *window - 1;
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

}  // namespace

int64_t first_key(std::span<const int64_t> boundaries, int64_t query, Window window) {
  const int64_t start = sample_around(boundaries, query).begin;
  return window ? std::max(start, query - *window + 1) : start;
}

std::vector<Block> blocks_between(std::span<const int64_t> boundaries, Span queries, Span keys,
                                  Window window) {
  if (queries == keys) return {diagonal(boundaries, queries, window)};

  // Two tiles share at most one sample: that of the first query.
  const Span sample = sample_around(boundaries, queries.begin);
  queries = queries.overlap(sample);
  keys = keys.overlap(sample);
  if (keys.empty()) return {};
  if (!window) return {{queries, keys, {}, {}, {}}};

  // Queries that see every key go apart from those that the window cuts. Flash attention masks
  // wrongly when a call with a window has more queries than keys, and this way none has.
  const int64_t first_cut = keys.begin + *window;
  const Span whole = queries.overlap({0, first_cut});
  const Span cut = queries.overlap({first_cut, keys.end + *window - 1});
  std::vector<Block> blocks;
  if (!whole.empty()) blocks.push_back({whole, keys, {}, {}, {}});
  if (!cut.empty()) blocks.push_back({cut, keys, *window - 1 - (cut.end - keys.end), {}, {}});
  return blocks;
}

}  // namespace longtune
