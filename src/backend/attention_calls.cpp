#include "backend/attention_calls.h"

#include <algorithm>
#include <bit>

namespace longtune {
namespace {

constexpr int64_t steps_a_tile = 16;
constexpr int64_t least_side = 128;  // what one of cuDNN's thread blocks takes

// Zero if there is none. cuDNN has no window, and lines up a causal mask at the first key where
// ours is lined up at the last.
int64_t largest_side_in(const AttentionCall& call, const HeadShape& heads,
                        std::span<const FixedShape> shapes) {
  const bool causal = call.mask.right == 0 && call.queries.size() == call.keys.size();
  if (call.mask.left || (call.mask.right && !causal)) return 0;
  const int64_t room = std::min(call.queries.size(), call.keys.size());
  int64_t side = 0;
  for (const FixedShape& shape : shapes) {
    if (shape.heads == heads && shape.causal == causal && shape.side <= room) {
      side = std::max(side, shape.side);
    }
  }
  return side;
}

// The strip below the square has all the keys, so it comes first.
void add_cut(std::vector<AttentionCall>& calls, const AttentionCall& whole, int64_t side) {
  const Span queries = whole.queries.part(0, side);
  const Span keys = whole.keys.part(0, side);
  const Span below{queries.end, whole.queries.end};
  const Span beside{keys.end, whole.keys.end};
  if (!below.empty()) calls.push_back({.queries = below, .keys = whole.keys, .mask = whole.mask});
  calls.push_back({.queries = queries,
                   .keys = keys,
                   .mask = whole.mask,
                   .fixed = true,
                   .repeats_keys = !below.empty()});
  if (beside.empty() || whole.mask.right) return;
  calls.push_back({.queries = queries,
                   .keys = beside,
                   .repeats_queries = true,
                   .repeats_keys = !below.empty()});
}

void add_packed(std::vector<AttentionCall>& calls, Mask mask, Span samples) {
  const std::span<const int32_t> boundaries = mask.boundaries;
  for (const Span some : Parts{samples, flash_samples_a_call}) {
    const Span rows{boundaries[some.begin], boundaries[some.end]};
    mask.boundaries = boundaries.subspan(some.begin, some.size() + 1);
    calls.push_back({.queries = rows, .keys = rows, .mask = mask});
  }
}

}  // namespace

Span keys_seen_by(const AttentionInputs& block, int64_t query) {
  const Mask& mask = block.mask;
  Span seen{0, block.keys.rows()};
  if (!mask.boundaries.empty()) {
    const auto next = std::upper_bound(mask.boundaries.begin(), mask.boundaries.end(), query);
    seen = {*(next - 1), *next};
  }
  const int64_t diagonal = query + block.keys.rows() - block.queries.rows();
  if (mask.left) seen.begin = diagonal - std::min(*mask.left, diagonal - seen.begin);
  if (mask.right) seen.end = diagonal + 1 + std::min(*mask.right, seen.end - diagonal - 1);
  return seen;
}

int64_t step_between_sides(int64_t tile_tokens) {
  const auto covering = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tile_tokens)));
  return std::max(covering / steps_a_tile, least_side);
}

std::vector<int64_t> fixed_sides(int64_t tile_tokens) {
  const int64_t step = step_between_sides(tile_tokens);
  std::vector<int64_t> sides;
  for (int64_t side = tile_tokens / step * step; side > 0 && side + step > tile_tokens / 2;
       side -= step) {
    sides.push_back(side);
  }
  return sides;
}

std::vector<AttentionCall> calls_for(const AttentionInputs& block,
                                     std::span<const FixedShape> shapes) {
  const HeadShape heads = head_shape_of(block);
  const std::span<const int32_t> boundaries = block.mask.boundaries;
  AttentionCall whole{.queries = {0, block.queries.rows()},
                      .keys = {0, block.keys.rows()},
                      .mask = {.left = block.mask.left, .right = block.mask.right}};
  std::vector<AttentionCall> calls;
  if (boundaries.empty()) {
    const int64_t side = largest_side_in(whole, heads, shapes);
    if (side == 0) return {whole};
    add_cut(calls, whole, side);
    return calls;
  }
  const int64_t samples = std::ssize(boundaries) - 1;
  int64_t first_waiting = 0;
  for (int64_t sample = 0; sample < samples; ++sample) {
    whole.queries = whole.keys = {boundaries[sample], boundaries[sample + 1]};
    const int64_t side = largest_side_in(whole, heads, shapes);
    if (side == 0) continue;
    add_packed(calls, block.mask, {first_waiting, sample});
    add_cut(calls, whole, side);
    first_waiting = sample + 1;
  }
  add_packed(calls, block.mask, {first_waiting, samples});
  return calls;
}

MatmulSteps::MatmulSteps(const HeadShape& heads, int64_t all_queries, int64_t all_keys)
    : shape(heads),
      queries(std::min({all_queries, most_queries,
                        static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(
                            std::max<int64_t>(most_rows / heads.heads, 1))))})),
      keys(std::min(round_up(all_keys, key_multiple), most_keys)) {}

// A key that no query of the block sees may hold anything, and NaN would survive a weight of 0.
Span MatmulSteps::keys_for(const AttentionInputs& block, Span queries) {
  const Span usable = keys_seen(block, {0, block.queries.rows()});
  const Span seen = keys_seen(block, queries);
  const int64_t size = round_up(seen.size(), key_multiple);
  return Span{0, size}.shifted(std::max(seen.end - size, usable.begin)).overlap(usable);
}

MatmulScratch MatmulSteps::scratch(
    Direction direction, const std::function<Tensor(DType, int64_t, int64_t)>& take) const {
  const int64_t rows = shape.heads * queries;
  MatmulScratch buffers{.queries = take(shape.dtype, rows, shape.head_dim),
                        .sums = take(DType::float32, rows, shape.head_dim),
                        .statistics = take(DType::float32, rows, 1),
                        .scores = take(DType::float32, rows, keys),
                        .weights = take(shape.dtype, rows, keys)};
  if (direction == Direction::forward) return buffers;
  buffers.d_values = take(shape.dtype, rows, shape.head_dim);
  buffers.d_weights = take(DType::float32, rows, keys);
  buffers.d_scores = take(shape.dtype, rows, keys);
  return buffers;
}

}  // namespace longtune
