#pragma once

#include "format/model_config.h"
#include "model/linear.h"
#include "model/norm.h"

namespace longtune {

// y = x + down(silu(gate(norm(x))) * up(norm(x))), in two halves, since backward needs only the
// first one's result.
class Mlp {
 public:
  Mlp(WeightTable& table, const ModelConfig& model, const std::optional<Lora>& lora);

  int64_t width() const { return gate_.outputs(); }  // of the rank's share

  // Completes x first, by adding the residual to it.
  void project_up(const TileContext& context, Tensor gate_up, Tensor x, Tensor residual) const;
  void narrow(const TileContext& context, Tensor y, Tensor gate_up, Tensor x) const;
  // `gradient` holds y's on entry and x's on return.
  void backward(const TileContext& context, Tensor gradient, Tensor gate_up, Tensor x) const;

 private:
  Tensor gate_of(Tensor gate_up) const { return gate_up.slice_columns({0, width()}); }
  Tensor up_of(Tensor gate_up) const { return gate_up.slice_columns({width(), 2 * width()}); }

  Norm norm_;
  Linear gate_;
  Linear up_;
  Linear down_;
};

}  // namespace longtune
