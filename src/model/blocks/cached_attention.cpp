#include "model/blocks/cached_attention.h"

#include "parallel/attention.h"

namespace longtune {
namespace {

// `cached` is (keys | values).
AttentionInputs inputs_from(Tensor queries, Tensor cached, const AttentionSpec& spec,
                            Mask mask = {}) {
  const Span columns{0, cached.columns()};
  return {.queries = queries,
          .keys = cached.slice_columns(columns.share(0, 2)),
          .values = cached.slice_columns(columns.share(1, 2)),
          .head_dim = spec.head_dim,
          .scale = spec.scale,
          .mask = mask,
          .soft_cap = spec.soft_cap};
}

// Calls `body(some positions, their rows of the cache)` for each run that is unbroken there.
template <typename Body>
void each_cached_run(const LayerCache& cache, const Feed& feed, Span positions, Body body) {
  while (!positions.empty()) {
    Span run = positions;
    if (cache.rolling_rows)
      run.end = std::min(run.end, round_up(run.begin + 1, *cache.rolling_rows));
    body(run, cache.rows.slice(Span{0, run.size()}.shifted(cache.row_of(feed, run.begin))));
    positions.begin = run.end;
  }
}

// The blocks are those of training: the tile with itself, and with each earlier tile.
void attend_for_prompt(const Pass& pass, Tensor out, Tensor queries, Tensor keys_values,
                       Tensor sinks, const LayerCache& cache, const Feed& feed,
                       const AttentionSpec& spec) {
  Kernels& kernels = pass.kernels();
  const Span positions = feed.positions;
  const int64_t tile = pass.layout.tile_tokens;
  Scratch scratch{pass, out.rows(), tile};
  const Tensor merged = scratch.take_wide("cache.merged", out.columns());
  const Tensor sums = scratch.take_wide("cache.log_sum_exp", out.columns() / spec.head_dim);
  const std::array<int64_t, 2> boundaries{0, positions.end};
  const PackedMask mask{boundaries, {spec.window}};
  if (mask.seen_by(positions) == positions && sinks.empty()) {
    const Block block = mask.blocks_between(positions, positions).front();
    return kernels.lone_attention({out, sums}, merged,
                                  inputs_from(queries, keys_values, spec, block.mask()));
  }
  begin_merging(kernels, {merged, sums}, sinks);
  const auto attend_to = [&](Span keys, Tensor cached) {
    for (const Block& block : mask.blocks_between(positions, keys)) {
      const Span rows = block.queries.shifted(-positions.begin);
      const Tensor seen = cached.slice(block.keys.shifted(-keys.begin));
      kernels.attention({merged.slice(rows), sums.slice(rows)},
                        inputs_from(queries.slice(rows), seen, spec, block.mask()));
    }
  };
  attend_to(positions, keys_values);
  const Span earlier{mask.seen_by(positions).begin, positions.begin};
  pass.device.repeat(Parts{earlier, tile},
                     [&](Span keys) { each_cached_run(cache, feed, keys, attend_to); });
  kernels.convert(out, merged);
}

// A prompt's tokens overwrite some that its first queries see, so they go in after the last layer
// has read those.
void roll_prompt_in(Kernels& kernels, const LayerCache& cache, const Feed& feed,
                    Tensor keys_values) {
  const Span positions = feed.positions;
  const Span last = positions.overlap({positions.end - *cache.rolling_rows, positions.end});
  each_cached_run(cache, feed, last, [&](Span run, Tensor rows) {
    kernels.convert(rows, keys_values.slice(run.shifted(-positions.begin)));
  });
}

// The order of the keys does not matter, so rows that have wrapped around are taken as they lie.
Span rows_seen_by(const Feed& feed, const LayerCache& cache, Window window) {
  const int64_t end = feed.positions.end;
  const int64_t count = std::min(end, window.value_or(end));
  return Span{0, count}.shifted(cache.row_of(feed, cache.rolling_rows ? 0 : end - count));
}

}  // namespace

void attend_to_cache(const TileContext& context, Tensor out, Tensor queries, Tensor keys_values,
                     Tensor sinks, const Decoding& decoding, const AttentionSpec& spec) {
  Kernels& kernels = context.kernels();
  const LayerCache& cache = decoding.cache;

  // The feeds of one token share one call.
  const Span rows = decoding.single_tokens();
  std::vector<Span> seen;
  for (const Feed& feed : decoding.feeds.first(rows.size()))
    seen.push_back(rows_seen_by(feed, cache, spec.window));
  if (!cache.rolling_rows) {
    kernels.scatter_rows(cache.rows, keys_values, context.tokens.cache_rows());
  } else if (!rows.empty()) {
    kernels.scatter_rows(cache.rows, keys_values.slice(rows),
                         context.tokens.slice(rows).rolling_rows());
  }
  if (!rows.empty()) {
    kernels.decode_attention(out.slice(rows), inputs_from(queries.slice(rows), cache.rows, spec),
                             sinks, seen);
  }

  decoding.each_prompt([&](const Feed& feed, Span prompt) {
    const Tensor own = keys_values.slice(prompt);
    attend_for_prompt(context.pass, out.slice(prompt), queries.slice(prompt), own, sinks, cache,
                      feed, spec);
    if (cache.rolling_rows && !cache.is_read_later) roll_prompt_in(kernels, cache, feed, own);
  });
}

}  // namespace longtune
