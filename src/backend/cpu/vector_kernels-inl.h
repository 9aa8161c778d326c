#if defined(LONGTUNE_CPU_VECTOR_KERNELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGTUNE_CPU_VECTOR_KERNELS_INL_H
#undef LONGTUNE_CPU_VECTOR_KERNELS_INL_H
#else
#define LONGTUNE_CPU_VECTOR_KERNELS_INL_H
#endif

#include <hwy/highway.h>

#include "backend/cpu/workers.h"
#include "backend/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {

// The kernels for one instruction set. Each is done when it returns.
class VectorKernels final : public Kernels {
 public:
  explicit VectorKernels(Workers& workers) : workers_(workers) {}

  // elementwise.cpp
  void fill(Tensor out, double value) override;
  void convert(Tensor out, Tensor in) override;
  void add(Tensor out, Tensor in) override;
  void add_bias(Tensor out, Tensor bias) override;
  void scale_rows(Tensor out, Tensor factors) override;
  void gather_rows(Tensor out, Tensor table, Tensor indices) override;
  void scatter_add_rows(Tensor table, Tensor in, Tensor indices, int32_t skipped) override;
  void scatter_rows(Tensor table, Tensor in, Tensor indices) override;
  void rotary_table(Tensor table, Tensor positions, Tensor frequencies, double scale) override;
  void rotate(Tensor out, Tensor x, Tensor table, Direction direction) override;
  void swiglu(Tensor out, Tensor gate_up) override;
  void swiglu_backward(Tensor d_gate_up, Tensor d_out, Tensor gate_up) override;
  void dropout(Tensor out, Tensor in, Tensor samples, Tensor positions, Dropout dropout,
               Write write) override;
  void optimize(Tensor weights, Moments moments, Tensor gradients, OptimizerStep update) override;

  // reductions.cpp
  void add_column_sums(Tensor sums, Tensor in) override;
  void add_squares(Tensor total, Tensor in) override;
  void rms_norm(Tensor out, Tensor x, Tensor weight, double epsilon) override;
  void rms_norm_backward(Tensor d_x, Tensor d_weight, Tensor d_out, Tensor x, Tensor weight,
                         double epsilon, Write write) override;
  void cross_entropy(Tensor losses, Tensor d_logits, Tensor logits, Tensor targets,
                     Tensor weights) override;

  // gemm.cpp
  void gemm(Tensor out, Factor a, Factor b, Write write, double scale) override;

  // attention.cpp
  void attention(AttentionOutputs merged, AttentionInputs block) override;
  void attention_backward(AttentionGradients gradients, Tensor d_values, AttentionOutputs merged,
                          AttentionInputs block) override;

  // decode_attention.cpp
  void decode_attention(Tensor out, AttentionInputs cache, std::span<const Span> seen) override;

 private:
  Workers& workers_;
};

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
