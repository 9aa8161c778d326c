#pragma once

#include <functional>
#include <optional>

#include "batch/packed_sequence.h"
#include "batch/token_table.h"
#include "parallel/group.h"
#include "parallel/tiles.h"

namespace longtune {

// What the host knows of a tile's token table.
struct TileTargets {
  int64_t trained_tokens = 0;
  Span terms;  // its rows among the terms that add up to the step's summaries
};

// Sums over tokens, to which the routers of a mixture of experts add in the forward pass. Each row
// is (the probabilities of all experts | how often each was chosen). Either matrix may be empty.
struct ExpertLoads {
  Tensor by_layer;
  Tensor by_sample;  // of the step, over all layers

  Tensor probabilities() const { return by_sample.slice_columns({0, by_sample.columns() / 2}); }
  // Before the backward pass, a sample's counts become the gradient of the balance loss with
  // respect to the probabilities of each of its tokens.
  Tensor slopes() const {
    return by_sample.slice_columns({by_sample.columns() / 2, by_sample.columns()});
  }
};

// One packed sequence's pass through the model.
struct Pass {
  Device& device;
  const Layout& layout;
  const Precision& precision;
  const Groups& groups;
  const PackedSequence& sequence;
  Tiled token_table;
  std::span<const TileTargets> tile_targets;  // of each tile; empty in a rehearsal
  std::optional<uint64_t> dropout_key;        // of the step; none in evaluation
  const std::function<void()>& may_stop;      // throws to abandon the step
  ExpertLoads expert_loads = {};
  double temperature = 1;  // that the head divides the logits by

  Kernels& kernels() const { return device.kernels(); }

  // A rehearsal trains on every token.
  TileTargets targets_of(const Tile& tile) const {
    return tile_targets.empty() ? TileTargets{tile.rows(), {0, tile.rows()}}
                                : tile_targets[tile.rounds.begin];
  }

  Tile tile(Span rounds, Span next_rounds) const {
    const Zigzag& zigzag = sequence.zigzag();
    next_rounds = next_rounds.overlap(zigzag.rounds());
    return {.rounds = rounds,
            .held = zigzag.held(groups.context.index, rounds),
            .next = zigzag.held(groups.context.index, next_rounds),
            .next_rounds = next_rounds};
  }

  // Ranks must stop together, and they all come to a boundary between layers equally often. Only a
  // single device may also stop between tiles.
  void between_layers() const {
    if (may_stop) may_stop();
  }
  void between_tiles() const {
    if (layout.mesh.devices() == 1) between_layers();
  }

  // Calls `body(tile)` for each tile that is not empty. The body must be per-token work, which
  // costs the same for all tiles of one size.
  template <typename Body>
  void each_tile(Body body) const {
    const auto tile_of = [&](int64_t round) {
      return tile({round, round + 1}, {round + 1, round + 2});
    };
    const auto size = [&](int64_t round) { return tile_of(round).rows(); };
    device.repeat(sequence.zigzag().rounds(), size, [&](int64_t round) {
      between_tiles();
      if (const Tile own = tile_of(round); own.rows() > 0) body(own);
    });
  }
};

// Scratch matrices of `rows` rows. Each takes room for `capacity` rows, so that memory never
// depends on what a packed sequence holds.
class Scratch {
 public:
  Scratch(const Pass& pass, int64_t rows, int64_t capacity)
      : scope_(pass.device.arena(Space::device)),
        precision_(pass.precision),
        rows_(rows),
        capacity_(capacity) {}
  Scratch(const Pass& pass, const Tile& tile)
      : Scratch(pass, tile.rows(), pass.layout.tile_tokens) {}

  Tensor take(std::string_view name, int64_t columns) {
    return scope_.take(name, precision_.narrow, capacity_, columns).first(rows_);
  }
  Tensor take_wide(std::string_view name, int64_t columns) {
    return scope_.take(name, precision_.wide, capacity_, columns).first(rows_);
  }
  Tensor take_indices(std::string_view name) {
    return scope_.take(name, DType::int32, capacity_, 1).first(rows_);
  }

 private:
  Scope scope_;
  const Precision& precision_;
  int64_t rows_;
  int64_t capacity_;
};

}  // namespace longtune
