#pragma once

#include <c10/core/Device.h>

#include "backend/kernels.h"

namespace at {
class Tensor;
}

namespace longtune {

// Each kernel as its equation in ATen calls, on any of PyTorch's devices. None waits for the
// device. Temporaries come from PyTorch's allocator.
class TorchKernels : public Kernels {
 public:
  explicit TorchKernels(c10::Device device) : device_(device) {}

  void fill(Tensor out, double value) override;
  void convert(Tensor out, Tensor in) override;
  void add(Tensor out, Tensor in) override;
  void gemm(Tensor out, Factor a, Factor b, Write write, double scale) override;
  void add_bias(Tensor out, Tensor bias) override;
  void scale_rows(Tensor out, Tensor factors) override;
  void add_column_sums(Tensor sums, Tensor in) override;
  void add_squares(Tensor total, Tensor in) override;
  void gather_rows(Tensor out, Tensor table, Tensor indices) override;
  void scatter_add_rows(Tensor table, Tensor in, Tensor indices, int32_t skipped) override;
  void scatter_rows(Tensor table, Tensor in, Tensor indices) override;
  void rms_norm(Tensor out, Tensor x, Tensor weight, double epsilon) override;
  void rms_norm_backward(Tensor d_x, Tensor d_weight, Tensor d_out, Tensor x, Tensor weight,
                         double epsilon, Write write) override;
  void rotary_table(Tensor table, Tensor positions, Tensor frequencies, double scale) override;
  void rotate(Tensor out, Tensor x, Tensor table, Direction direction) override;
  void swiglu(Tensor out, Tensor gate_up) override;
  void swiglu_backward(Tensor d_gate_up, Tensor d_out, Tensor gate_up) override;
  void dropout(Tensor out, Tensor in, Tensor samples, Tensor positions, Dropout dropout,
               Write write) override;
  void cross_entropy(Tensor losses, Tensor d_logits, Tensor logits, Tensor targets,
                     Tensor weights) override;
  void attention(AttentionOutputs merged, AttentionInputs block) override;
  void attention_backward(AttentionGradients gradients, Tensor d_values, AttentionOutputs merged,
                          AttentionInputs block) override;
  void decode_attention(Tensor out, AttentionInputs cache, std::span<const Span> seen) override;
  void optimize(Tensor weights, Moments moments, Tensor gradients, OptimizerStep update) override;

  // Merges attention over further keys into `merged`. `values` is shaped as merged's, and
  // `log_sum_exp` is wide [heads, queries], as flash attention leaves it.
  virtual void merge_attention(AttentionOutputs merged, Tensor values, Tensor log_sum_exp);

 protected:
  // Exactly the tensor's own elements, so that no operator can reach its neighbours.
  at::Tensor view(Tensor tensor) const;

  // A copy to compute with: int64 for indices, float64 for float64, and otherwise float32. It is
  // contiguous and aligned, so results depend on neither a tensor's place nor its stride.
  at::Tensor load(Tensor tensor) const;

  // out = or += value, rounded once. `value` has out's elements in any shape.
  void store(Tensor out, const at::Tensor& value, Write write = Write::assign) const;

 private:
  c10::Device device_;
};

}  // namespace longtune
