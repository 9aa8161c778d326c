#pragma once

#include "parallel/blocks.h"
#include "parallel/pass.h"

namespace longtune {

// Attention over a whole row, as a sum of blocks in the ring's order.
struct RingAttention {
  Tiled queries;
  Tiled keys_values;  // (keys | values)
  Tiled outputs;
  Tiled log_sum_exp;
  int64_t head_dim;
  double scale;  // the factor on q.k
  Reach reach;

  void forward(const Pass& pass) const;

  // `gradients` holds the outputs' on entry and the queries' on return. d_keys_values is wide.
  void backward(const Pass& pass, Tiled gradients, Tiled d_keys_values) const;
};

}  // namespace longtune
