#pragma once

#include "format/layer_spec.h"
#include "model/norm.h"

namespace longtune {

// The norm of a layer's queries, or of its keys. It takes a tensor-parallel rank's own heads.
class HeadNorm {
 public:
  // `own` is this rank's part of the `width` columns of all heads.
  HeadNorm(WeightTable& table, std::string name, const AttentionSpec& spec, int64_t width,
           Span own);

  // `rotary` is empty in a layer that does not rotate.
  void forward_and_rotate(const TileContext& context, Tensor y, Tensor x, Tensor rotary) const;
  // Turns the gradient of the normalised heads into that of x.
  void backward(const TileContext& context, Tensor gradient, Tensor x) const;

 private:
  void forward(const TileContext& context, Tensor y, Tensor x) const;
  bool needs_other_ranks() const { return spans_all_heads_ && own_.size() < width_; }
  Temporary with_other_ranks(const TileContext& context, Tensor own) const;

  bool spans_all_heads_;
  int64_t head_dim_;
  int64_t width_;
  Span own_;
  Norm norm_;
};

// Gemma 4 normalises each head of values too, without a weight.
void normalize_values(const TileContext& context, Tensor y, Tensor x, const AttentionSpec& spec);
void normalize_values_backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x,
                               const AttentionSpec& spec, Write write);

}  // namespace longtune
