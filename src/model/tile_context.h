#pragma once

#include "model/weight_bank.h"
#include "parallel/pass.h"

namespace longtune {

// What row-wise code works with: one stage's weights, on some tokens of a tile.
struct TileContext {
  const Pass& pass;
  const StageWeights& weights;
  TokenTable tokens;
  int64_t capacity;  // the most tokens that this work is ever given

  Kernels& kernels() const { return pass.kernels(); }
  Scratch scratch() const { return {pass, tokens.rows(), capacity}; }

  // Completes a matrix of which each share of the model has computed one addend.
  void sum_shares(Tensor matrix) const {
    sum_over(pass.device, pass.groups.tensor, matrix, capacity * matrix.columns());
  }
};

}  // namespace longtune
