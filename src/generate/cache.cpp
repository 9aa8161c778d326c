#include "generate/cache.h"

#include <cmath>
#include <limits>

#include "parallel/blocks.h"

namespace longtune {

KeyValueCache::KeyValueCache(Device& device, const Architecture& model, DType dtype, int64_t tokens)
    : config_(model.config),
      tokens_(tokens),
      keys_values_(device.arena(Space::device)
                       .take(Part::activations, "cache", dtype, config_.layers() * tokens,
                             2 * model.attention.key_width())) {}

void KeyValueCache::attend(const Pass& pass, std::span<const Feed> feeds, int64_t layer, Tensor out,
                           Heads heads) const {
  const Tensor both = keys_values_.slice(Span{0, tokens_}.shifted(layer * tokens_));
  const Window window = config_.windows[layer];
  const auto inputs = [&](Span queries, Span keys) {
    const auto half = [&](int64_t which) {
      return both.slice(keys).slice_columns(Span{0, both.columns()}.share(which, 2));
    };
    return AttentionInputs{heads.queries.slice(queries), half(0), half(1), config_.head_dim,
                           1 / std::sqrt(static_cast<double>(config_.head_dim))};
  };
  const Lease tokens = pass.token_table.read(pass.tile({0, 1}, {}));
  pass.kernels().scatter_rows(both, heads.keys_values, TokenTable{tokens}.cache_rows());

  std::vector<Span> seen;
  for (const Feed& feed : feeds) {
    if (feed.positions.size() > 1) break;
    const int64_t end = feed.positions.end;
    seen.push_back(Span{end - std::min(end, window.value_or(end)), end}.shifted(feed.first_row));
  }
  Span rows{0, std::ssize(seen)};
  if (!rows.empty())
    pass.kernels().decode_attention(out.slice(rows), inputs(rows, {0, tokens_}), seen);
  for (const Feed& feed : feeds.subspan(seen.size())) {
    rows = {rows.end, rows.end + feed.positions.size()};
    attend_prompt(pass, feed.positions, window, out.slice(rows),
                  inputs(rows, Span{0, feed.positions.end}.shifted(feed.first_row)));
  }
}

// The blocks are those of training: the tile with itself, and with each earlier tile.
void KeyValueCache::attend_prompt(const Pass& pass, Span positions, Window window, Tensor out,
                                  AttentionInputs cached) const {
  Kernels& kernels = pass.kernels();
  const int64_t tile = pass.layout.tile_tokens;
  Scratch scratch{pass, out.rows(), tile};
  const Tensor merged = scratch.take_wide("cache.merged", out.columns());
  const Tensor sums = scratch.take_wide("cache.log_sum_exp", out.columns() / config_.head_dim);
  kernels.fill(merged, 0);
  kernels.fill(sums, -std::numeric_limits<double>::infinity());

  const std::array<int64_t, 2> boundaries{0, positions.end};
  const PackedMask mask{boundaries, {window}};
  const auto attend_to = [&](Span keys) {
    for (const Block& block : mask.blocks_between(positions, keys)) {
      const Span rows = block.queries.shifted(-positions.begin);
      kernels.attention(
          {merged.slice(rows), sums.slice(rows)},
          {cached.queries.slice(rows), cached.keys.slice(block.keys),
           cached.values.slice(block.keys), cached.head_dim, cached.scale, block.mask()});
    }
  };
  attend_to(positions);
  const Span earlier{mask.seen_by(positions).begin, positions.begin};
  pass.device.repeat(Parts{earlier, tile}, attend_to);
  kernels.convert(out, merged);
}

}  // namespace longtune
