#pragma once

#include "model/tile_context.h"

namespace longtune {

// RMS norm, over all of a token's values or over each of its heads.
class Norm {
 public:
  enum class Over { token, heads };

  Norm(WeightTable& table, std::string name, int64_t width, Normalization rule,
       Over over = Over::token)
      : weight_(table.declare({.name = std::move(name), .shape = {width}})),
        rule_(rule),
        adds_gradient_(over == Over::heads || table.tensor_rank().index == 0) {}

  bool learns() const { return weight_.trained; }

  void forward(const TileContext& context, Tensor y, Tensor x) const {
    context.kernels().rms_norm(y, x, context.weights.value(weight_), rule_);
  }
  // x += residual first.
  void add_and_forward(const TileContext& context, Tensor y, Tensor x, Tensor residual) const {
    context.kernels().add_and_norm(y, x, residual, context.weights.value(weight_), rule_);
  }
  void forward_and_rotate(const TileContext& context, Tensor y, Tensor x, Tensor rotary) const {
    context.kernels().norm_and_rotate(y, x, context.weights.value(weight_), rule_, rotary);
  }
  void backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x, Write write) const {
    const Tensor d_weight = adds_gradient_ ? context.weights.gradient(weight_) : Tensor{};
    context.kernels().rms_norm_backward(d_x, d_weight, d_y, x, context.weights.value(weight_),
                                        rule_, write);
  }

 private:
  Weight weight_;
  Normalization rule_;
  // The tensor-parallel ranks' gradients of the weight are summed. Each rank has heads of its own,
  // but all have the same whole tokens, which only the first rank counts.
  bool adds_gradient_;
};

}  // namespace longtune
