#pragma once

#include <optional>
#include <string>

#include "format/adapter.h"
#include "model/tile_context.h"

namespace longtune {

// y = x W^T + b, and with LoRA + scale * dropout(x) A^T B^T.
//
// Split by rows, a share computes some of y, and one addend of d_x, which the caller must sum.
// Split by columns, it takes some of x, and forward sums the addends of y.
class Linear {
 public:
  struct Spec {
    std::string name;
    int64_t outputs;
    int64_t inputs;
    bool bias;
    TensorSplit split;
  };

  // The module is adapted if `lora` lists the last part of its name.
  Linear(WeightTable& table, const Spec& spec, const std::optional<Lora>& lora);
  explicit Linear(Weight matrix) : matrix_(std::move(matrix)) {}

  // Of the rank's share.
  int64_t outputs() const { return matrix_.rows(); }
  // If not, backward does not look at x.
  bool learns() const { return matrix_.trained || adapter_; }

  void forward(const TileContext& context, Tensor y, Tensor x) const;
  void backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x,
                Write write = Write::assign) const;

 private:
  struct Adapter {
    Weight down;  // A
    Weight up;    // B
    double dropout;
    std::vector<double> scales = {};  // for each stage
  };
  struct LowRank {
    Tensor input;  // x after dropout
    Tensor value;  // input A^T
  };

  double scale(const TileContext& context) const;
  std::optional<Dropout> dropout(const TileContext& context) const;
  LowRank project_down(const TileContext& context, Scratch& scratch, Tensor x) const;
  void adapter_backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x) const;

  Weight matrix_;
  bool adds_bias_ = false;  // of the addends of a sum, only one does
  std::optional<Weight> bias_;
  std::optional<Adapter> adapter_;
};

}  // namespace longtune
