#pragma once

// What all back ends must agree on about AdamW's 8-bit moments. The fused kernels include it too.

#include <cstdint>

namespace longtune {

// So many consecutive values of a whole weight, in row-major order, share a scale.
inline constexpr int64_t moment_block_values = 256;

// Where the blocks of a whole weight begin among some of its values: `count` that follow each other
// in a range of its columns. The values of one block always lie together there. A block may have
// only some of its values among them, or none.
struct BlockEdges {
  int64_t width = 1;  // of the whole weight
  int64_t first_column = 0;
  int64_t columns = 1;
  int64_t skipped = 0;  // the values of those columns, from the weight's first row on, before these
  int64_t count = 0;
  int64_t first_block = 0;  // of the whole weight
  int64_t blocks = 0;

  // Where a value is in the whole weight.
  constexpr int64_t index_of(int64_t value) const {
    return (skipped + value) / columns * width + first_column + (skipped + value) % columns;
  }

  // The first value of a block, or where it would be. Blocks count from `first_block`.
  constexpr int64_t start_of(int64_t block) const {
    const int64_t index = (first_block + block) * moment_block_values;
    const int64_t before = index / width * columns + within(index % width - first_column, columns);
    return within(before - skipped, count);
  }

  // With the blocks from that of the first value to that of the last.
  constexpr BlockEdges with_blocks() const {
    const int64_t first = index_of(0) / moment_block_values;
    const int64_t last = index_of(count - 1) / moment_block_values;
    return {width, first_column, columns, skipped, count, first, last + 1 - first};
  }

  // Of the blocks [begin, end).
  constexpr BlockEdges slice(int64_t begin, int64_t end) const {
    BlockEdges part = *this;
    part.skipped += start_of(begin);
    part.count = start_of(end) - start_of(begin);
    part.first_block += begin;
    part.blocks = end - begin;
    return part;
  }

  static constexpr int64_t within(int64_t value, int64_t most) {
    return value < 0 ? 0 : value > most ? most : value;
  }
};

// Finds the nearest entry of a dynamic map (core/dynamic_map.h) without a search. The entries of a
// decade are evenly spaced, so a line gives their places. The least of all decades' lines, rounded
// down, is the place of the entry below a magnitude. Places count from the map's zero.
template <bool is_signed>
struct MapPlaces {
  static constexpr int index = is_signed ? 0 : 1;  // among the maps, and among a block's scales
  static constexpr int zero_code = is_signed ? 127 : 0;
  static constexpr int last_place = 255 - zero_code;
  static constexpr int decades = 7;

  static constexpr float parts(int decade) {
    return static_cast<float>((is_signed ? 1 : 2) << decade);
  }
  static constexpr float slope(int decade) {
    float length = 0.9e-6F;
    for (int lower = 0; lower < decade; ++lower) length *= 10;
    return parts(decade) / length;
  }
  // A decade starts at a ninth of its length, and its first entry lies half a part further.
  static constexpr float offset(int decade) {
    return parts(decade) - (is_signed ? 0.0F : 1.0F) - parts(decade) / 9 - 0.5F;
  }
};

using MeanPlaces = MapPlaces<true>;
using SquarePlaces = MapPlaces<false>;

// A smaller scale is taken as this when values are divided by it. It is the least normal float32.
inline constexpr float least_moment_scale = 0x1p-126F;

}  // namespace longtune
