#pragma once

#include <array>

#include "backend/cuda/fused_kernels.h"
#include "backend/cuda_driver.h"
#include "backend/flash_limits.h"

namespace longtune::cuda {

// Adds the operators that PyTorch has only on CUDA: products of bfloat16 summed in float32, and
// flash attention. Tensors that those do not take, which no run has, get the plain forms.
class CudaKernels final : public FusedKernels {
 public:
  static constexpr int64_t offsets_bytes = 512;
  static constexpr int64_t workspace_bytes = FusedKernels::workspace_bytes + offsets_bytes;

  CudaKernels(const Driver& driver, c10::Device device, Launch launch)
      : FusedKernels(device, std::move(launch)), driver_(driver) {}

  void set_workspace(Tensor bytes) override;

  void gemm(Tensor out, Factor a, Factor b, Write write, double scale) override;
  void attention(AttentionOutputs merged, AttentionInputs block) override;
  void attention_backward(AttentionGradients gradients, Tensor d_values, AttentionOutputs merged,
                          AttentionInputs block) override;

 private:
  struct Call;

  // A list of sample offsets on the device, and what it holds.
  struct Offsets {
    Tensor words;
    std::array<int32_t, flash_samples_a_call + 1> known;
  };

  template <typename Body>
  void each_call(const AttentionInputs& block, Body body);
  at::Tensor write_offsets(Offsets& offsets, std::span<const int32_t> boundaries);

  const Driver& driver_;
  Offsets query_offsets_{};
  Offsets key_offsets_{};
};

}  // namespace longtune::cuda
