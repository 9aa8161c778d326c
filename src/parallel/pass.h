#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "batch/row.h"
#include "batch/token_table.h"
#include "parallel/tiles.h"

namespace longtune {

// One row's way through the model.
struct Pass {
  Device& device;
  const Layout& layout;
  const Precision& precision;
  const Row& row;
  Tiled token_table;
  std::vector<int64_t> trained_tokens;  // of each tile; empty in a rehearsal, which trains all
  std::optional<uint64_t> dropout_key;  // of the step; none in evaluation
  const std::function<void()>& between_tiles;  // may throw, to abandon the step

  Kernels& kernels() const { return device.kernels(); }

  int64_t trained_in(const Tile& tile) const {
    return trained_tokens.empty() ? tile.rows() : trained_tokens[static_cast<size_t>(tile.index)];
  }

  // `kind` is as for Device::repeat.
  template <typename Kind, typename Body>
  void each_tile(Kind kind, Body body) const {
    device.repeat({0, row.tiles()}, kind, [&](int64_t index) {
      if (between_tiles) between_tiles();
      body(Tile{index, row.tile(index), row.tile(index + 1)});
    });
  }

  // For row-wise work, which is the same for tiles of one size.
  template <typename Body>
  void each_tile(Body body) const {
    each_tile([&](int64_t index) { return row.tile(index).size(); }, body);
  }
};

// Scratch matrices of `rows` rows. Each takes room for `capacity` rows, so that memory never
// depends on what a row holds.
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

 private:
  Scope scope_;
  const Precision& precision_;
  int64_t rows_;
  int64_t capacity_;
};

}  // namespace longtune
