#pragma once

#include "model/weight_bank.h"
#include "parallel/pass.h"

namespace longtune {

// What a module works with when it treats each token alone: one stage's weights, and some tokens of
// a tile.
struct TileContext {
  const Pass& pass;
  const StageWeights& weights;
  TokenTable tokens;
  int64_t capacity;  // the most tokens that this work is ever given

  Kernels& kernels() const { return pass.kernels(); }
  Scratch scratch() const { return {pass, tokens.rows(), capacity}; }
  // Sums a matrix over the tensor-parallel ranks, each of which has computed one addend.
  void all_reduce(Tensor matrix) const {
    sum_over(pass.device, pass.groups.tensor, matrix, capacity * matrix.columns());
  }
};

// Calls `body(context)` for one tile.
template <typename Body>
void in_tile(const Pass& pass, const StageWeights& weights, const Tile& tile, Body body) {
  const Lease tokens = pass.token_table.read(tile);
  body(TileContext{.pass = pass,
                   .weights = weights,
                   .tokens = TokenTable{tokens},
                   .capacity = pass.layout.tile_tokens});
}

// Calls `body(context, tile)` for each of the rank's tiles.
template <typename Body>
void each_tile(const Pass& pass, const StageWeights& weights, Body body) {
  pass.each_tile([&](const Tile& tile) {
    in_tile(pass, weights, tile, [&](const TileContext& context) { body(context, tile); });
  });
}

// A result in scratch memory, which is given back when this ends. It lets calls nest as they do in
// an equation: f(context, g(context, x)).
class Temporary {
 public:
  // `compute(matrix)` fills it.
  template <typename Compute>
  Temporary(const TileContext& context, std::string_view name, int64_t columns,
            const Compute& compute)
      : scratch_(std::in_place, context.pass, context.tokens.rows(), context.capacity),
        matrix_(scratch_->take(name, columns)) {
    compute(matrix_);
  }
  // For a step that turns out to change nothing.
  explicit Temporary(Tensor unchanged) : matrix_(unchanged) {}

  // Only one that has a name gives a view, so that the view cannot outlive the memory by accident.
  // NOLINTNEXTLINE(google-explicit-constructor): it is made to be passed as a Tensor
  operator Tensor() const& { return matrix_; }
  // NOLINTNEXTLINE(google-explicit-constructor): it rules that conversion out
  operator Tensor() const&& = delete;

 private:
  std::optional<Scratch> scratch_;
  Tensor matrix_;
};

}  // namespace longtune
