#pragma once

#include <algorithm>

#include "model/activations.h"
#include "model/tile_context.h"

namespace longtune {

// Some tokens of one sequence that is being generated, which go through the model in one step.
struct Feed {
  const int32_t* ids = nullptr;  // of the whole sequence; null in a rehearsal
  Span positions;
  int64_t length = 0;             // of the whole sequence so far
  int64_t first_row = 0;          // of the sequence in a cache, where its tokens lie in order
  int64_t first_rolling_row = 0;  // the same in a rolling cache
  int64_t slot = 0;               // of its recurrent state
  bool predicts = false;          // whether the token after its last one is to be chosen
  uint64_t draw_key = 0;          // for the random draw of that token
};

// What generation keeps of earlier tokens, for one layer.
struct LayerCache {
  Tensor rows;  // one for each token
  // A rolling cache has at most so many rows for a sequence, which is the layer's sliding
  // window. A token overwrites the one that has just left the window.
  std::optional<int64_t> rolling_rows = {};
  bool is_read_later = false;  // by another layer, in the same step
  Tensor states = {};          // of a recurrent layer, with a row for each slot

  int64_t row_of(const Feed& feed, int64_t position) const {
    return rolling_rows ? rolling_row(feed, position, *rolling_rows) : feed.first_row + position;
  }
  static int64_t rolling_row(const Feed& feed, int64_t position, int64_t window) {
    return feed.first_rolling_row + position % window;
  }
};

// A step of generation, for one layer. The pass has one tile, which holds the feeds' tokens, those
// of one-token feeds first.
struct Decoding {
  std::span<const Feed> feeds;
  LayerCache cache;

  // The rows of the tile, and so the feeds, that come before any feed of several tokens.
  Span single_tokens() const {
    const auto is_longer = [](const Feed& feed) { return feed.positions.size() > 1; };
    return {0, std::ranges::find_if(feeds, is_longer) - feeds.begin()};
  }
  // Calls `body(feed, its rows of the tile)` for each of the other feeds.
  template <typename Body>
  void each_prompt(Body body) const {
    Span rows = single_tokens();
    for (const Feed& feed : feeds.subspan(rows.size())) {
      rows = {rows.end, rows.end + feed.positions.size()};
      body(feed, rows);
    }
  }
};

struct LayerTile;

// A packed sequence's way through one layer, while the layer's weights are on the device.
struct LayerPass {
  const Pass& pass;
  const StageWeights& weights;
  Activations& activations;
  std::span<const RotaryAngles> rotaries;
  Direction direction = Direction::forward;  // backward too while that repeats forward steps
  std::optional<Decoding> decoding = {};

  bool keeps(const Activation& activation) const { return activations.keeps(activation); }
  Tiled operator[](const Activation& activation) const {
    return activations.of(activation, weights.index());
  }

  // Calls `body(const LayerTile&)` for each of the rank's tiles.
  template <typename Body>
  void each_tile(Body body) const;
  // The same for one tile, which is not empty.
  template <typename Body>
  void in_tile(const Tile& tile, Body body) const;
};

// One tile of that way.
struct LayerTile : TileContext {
  const LayerPass& layer;
  const Tile& tile;

  PendingLease read(const Activation& activation) const { return layer[activation].read(tile); }
  PendingLease write(const Activation& activation) const { return layer[activation].write(tile); }

  PendingLease update(const Activation& activation) const { return layer[activation].update(tile); }
  PendingLease input() const { return layer.activations.input_of(weights.index()).read(tile); }
  PendingLease output() const {
    return layer.activations.input_of(weights.index() + 1).write(tile);
  }
  // The gradient of the residual stream, which the backward pass updates in place.
  PendingLease gradient() const { return layer.activations.stream().update(tile); }
};

template <typename Body>
void LayerPass::each_tile(Body body) const {
  pass.each_tile([&](const Tile& tile) { in_tile(tile, body); });
}

template <typename Body>
void LayerPass::in_tile(const Tile& tile, Body body) const {
  longtune::in_tile(pass, weights, tile, [&](const TileContext& context) {
    body(LayerTile{context, *this, tile});
  });
}

}  // namespace longtune
