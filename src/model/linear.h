#pragma once

#include <optional>
#include <string>

#include "model/tile_context.h"

namespace longtune {

// y = x W^T + b, and with LoRA + scale * dropout(x) A^T B^T.
//
// If W is split by rows, a tensor-parallel rank computes some columns of y, and one addend of d_x,
// which the caller must all-reduce. If it is split by columns, a rank takes some columns of x, and
// `forward` all-reduces y.
class Linear {
 public:
  struct Spec {
    std::string name;
    int64_t outputs;
    int64_t inputs;
    bool bias;
    TensorSplit split;
  };

  // The module gets an adapter if the table's LoRA targets the last part of its name.
  Linear(WeightTable& table, const Spec& spec);

  int64_t outputs() const { return matrix_.rows(); }  // on this tensor-parallel rank
  // If not, `backward` does not look at x.
  bool learns() const { return matrix_.trained || adapter_; }

  void forward(const TileContext& context, Tensor y, Tensor x) const;
  void backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x,
                Write write = Write::assign) const;

 private:
  struct Adapter {
    Weight down;  // A
    Weight up;    // B
    double dropout;
  };

  struct LowRank {
    Tensor input;  // x after dropout
    Tensor value;  // input A^T
  };

  double scale(const TileContext& context) const {
    return context.weights.stage().lora_scale(adapter_->down);
  }
  std::optional<Dropout> dropout(const TileContext& context) const;
  LowRank project_down(const TileContext& context, Scratch& scratch, Tensor x) const;
  void adapter_backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x) const;

  Weight matrix_;
  bool adds_bias_ = false;  // Where y is all-reduced, only the first rank adds the bias.
  std::optional<Weight> bias_;
  std::optional<Adapter> adapter_;
};

}  // namespace longtune
