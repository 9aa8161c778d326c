#pragma once

#include "format/layer_spec.h"
#include "model/norm.h"

// The two halves of a ResidualSpec: what is done to a block's input, and to its output.
namespace longtune {

// A norm, or nothing.
class BeforeBlock {
 public:
  BeforeBlock(WeightTable& table, const ResidualSpec& spec, int64_t hidden);

  void forward(const TileContext& context, Tensor y, Tensor x) const;
  Temporary operator()(const TileContext& context, const Lease& x) const;
  // The same after x += residual, which a GPU does in the same pass over memory.
  Temporary after_adding(const TileContext& context, Tensor x, const Lease& residual) const;
  // Adds to d_x.
  void backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x) const;

 private:
  std::optional<Norm> norm_;
};

// A norm and then a constant factor, or either, or nothing.
class AfterBlock {
 public:
  AfterBlock(WeightTable& table, const ResidualSpec& spec, int64_t hidden);

  // In place.
  void operator()(const TileContext& context, Tensor x) const;
  // Gives the gradient of the block's output. A norm needs that output, which is not kept, so it
  // has `recompute` write it again.
  Temporary backward(const TileContext& context, Tensor d_y,
                     const std::function<void(Tensor)>& recompute) const;

 private:
  std::optional<Norm> norm_;
  double scale_;
};

}  // namespace longtune
