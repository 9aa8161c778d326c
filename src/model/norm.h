#pragma once

#include "model/work.h"

namespace longtune {

// RMS norm, over a whole row or over each of its heads.
class Norm {
 public:
  enum class Over { row, heads };

  Norm(WeightTable& table, std::string name, int64_t width, double epsilon, Over over = Over::row)
      : weight_(table.declare(std::move(name), {width})),
        epsilon_(epsilon),
        learns_here_(over == Over::heads || table.share().index == 0) {}

  void forward(const Work& work, Tensor y, Tensor x) const {
    work.kernels().rms_norm(y, x, work.weights.value(weight_), epsilon_);
  }

  // x += residual first.
  void add_and_forward(const Work& work, Tensor y, Tensor x, Tensor residual) const {
    work.kernels().add_and_norm(y, x, residual, work.weights.value(weight_), epsilon_);
  }

  void forward_and_rotate(const Work& work, Tensor y, Tensor x, Tensor rotary) const {
    work.kernels().norm_and_rotate(y, x, work.weights.value(weight_), epsilon_, rotary);
  }

  void backward(const Work& work, Tensor d_x, Tensor d_y, Tensor x, Write write) const {
    const Tensor d_weight = learns_here_ ? work.weights.gradient(weight_) : Tensor{};
    work.kernels().rms_norm_backward(d_x, d_weight, d_y, x, work.weights.value(weight_), epsilon_,
                                     write);
  }

 private:
  Weight weight_;
  double epsilon_;
  bool learns_here_;  // Every share has its own heads but the same rows, which count once.
};

}  // namespace longtune
