#pragma once

#include <functional>
#include <set>
#include <string_view>

#include "backend/torch/torch_kernels.h"

namespace longtune::cuda {

// Starts a kernel of the fused source on the compute stream. Every kernel has one parameter, a
// struct, which is copied from `arguments` before this returns.
using Launch =
    std::function<void(const char* name, uint32_t blocks, uint32_t threads, void* arguments)>;

// The row kernels, each as one pass over memory. Any that is not fused is its plain form.
class FusedKernels : public TorchKernels {
 public:
  static constexpr int64_t workspace_bytes = 1 << 20;

  // With an empty `launch`, none is fused.
  FusedKernels(c10::Device device, Launch launch);

  virtual void set_workspace(Tensor bytes);

  // By the name of its method. False if it is not fused, or no longer.
  bool stop_fusing(std::string_view kernel);
  bool fuses_all() const;

  void convert(Tensor out, Tensor in) override;
  void add(Tensor out, Tensor in) override;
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
  void add_and_norm(Tensor out, Tensor x, Tensor residual, Tensor weight, double epsilon) override;
  void rotary_table(Tensor table, Tensor positions, Tensor frequencies, double scale) override;
  void rotate(Tensor out, Tensor x, Tensor table, Direction direction) override;
  void norm_and_rotate(Tensor out, Tensor x, Tensor weight, double epsilon, Tensor table) override;
  void swiglu(Tensor out, Tensor gate_up) override;
  void swiglu_backward(Tensor d_gate_up, Tensor d_out, Tensor gate_up) override;
  void dropout(Tensor out, Tensor in, Tensor samples, Tensor positions, Dropout dropout,
               Write write) override;
  void cross_entropy(Tensor losses, Tensor d_logits, Tensor logits, Tensor targets,
                     Tensor weights) override;
  void merge_attention(AttentionOutputs merged, Tensor values, Tensor log_sum_exp) override;
  void decode_attention(Tensor out, AttentionInputs cache, std::span<const Span> seen) override;
  void optimize(Tensor weights, Moments moments, Tensor gradients, OptimizerStep update) override;

 private:
  bool is_plain(std::string_view kernel) const { return !fused_.contains(kernel); }

  template <typename Arguments>
  void start(int64_t blocks, Arguments arguments);

  void sum_columns(Tensor sums, Tensor in, Write write);
  Tensor partial_sums(int64_t rows, int64_t columns) const;

  Launch launch_;
  std::set<std::string_view> fused_;
  Tensor workspace_;
};

}  // namespace longtune::cuda
