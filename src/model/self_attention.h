#pragma once

#include "format/model_config.h"
#include "model/linear.h"
#include "model/norm.h"

namespace longtune {

// A tile of attention's inputs, or of their gradients.
struct Heads {
  Tensor queries;
  Tensor keys_values;  // (keys | values)
};

// The row-wise parts of y = output(attention(project(x))). What lies between crosses tokens and
// belongs to RingAttention.
class SelfAttention {
 public:
  SelfAttention(WeightTable& table, const ModelConfig& model, const std::optional<Lora>& lora);

  // Of the rank's share.
  int64_t query_width() const { return query_.outputs(); }
  int64_t key_width() const { return key_.outputs(); }
  // The width of `before_norm`: queries and keys as projected, in a family that then normalises
  // them. 0 in the others.
  int64_t before_norm_width() const { return head_norms_ ? query_.outputs() + key_.outputs() : 0; }

  // `rotary` is the tile's table of cosines and sines.
  void project(const TileContext& context, Heads heads, Tensor before_norm, Tensor x,
               Tensor rotary) const;
  // Adds to d_x.
  void project_backward(const TileContext& context, Tensor d_x, Heads d_heads, Tensor before_norm,
                        Tensor x, Tensor rotary) const;

  const Linear& output() const { return output_; }

 private:
  struct HeadNorms {
    Norm query;
    Norm key;
  };

  // The first columns of a pair that ends with keys or values, and those last columns.
  Tensor front(Tensor pair) const {
    return pair.slice_columns({0, pair.columns() - key_.outputs()});
  }
  Tensor back(Tensor pair) const {
    return pair.slice_columns({pair.columns() - key_.outputs(), pair.columns()});
  }

  Norm norm_;
  Linear query_;
  Linear key_;
  Linear value_;
  Linear output_;
  std::optional<HeadNorms> head_norms_;
};

}  // namespace longtune
