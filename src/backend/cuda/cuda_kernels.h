#pragma once

#include <array>
#include <functional>
#include <set>
#include <string_view>

#include "backend/attention_calls.h"
#include "backend/cuda_driver.h"
#include "backend/torch/torch_kernels.h"
#include "backend/traits.h"

namespace longtune::cuda {

// Starts a kernel of the fused source on the compute stream. Every kernel has one parameter, a
// struct, which is copied from `arguments` before this returns.
using Launch =
    std::function<void(const char* name, uint32_t blocks, uint32_t threads, void* arguments)>;

struct Attended;
struct AttentionOperator;
struct Operands;

// What other libraries compute in the place of flash attention 2.
struct AttentionLibraries {
  std::vector<FixedShape> cudnn;
  std::vector<HeadShape> flash_3;  // every other call with these heads
};

// The kernels on a GPU. Matmuls (cuda_kernels.cpp) and attention (cuda_attention.cpp) are operators
// that PyTorch has only on CUDA: cuBLAS on bfloat16 with float32 sums, flash attention and cuDNN.
// Row kernels (fused_kernels.cpp) are our own, each one pass over memory. Heads that flash
// attention lacks get a mix of the two (matmul_attention.cpp), which counts as the fused
// "matmul_attention". The delta rule (delta_kernels.cpp) is such a mix too.
//
// Each falls back on its plain form in TorchKernels: a row kernel if it is not fused, and an
// operator for tensors that it does not support, which no run has.
class CudaKernels final : public TorchKernels {
 public:
  // The workspace holds the fused kernels' partial sums, and then flash attention's offsets.
  static constexpr int64_t offsets_bytes = 512;
  static constexpr int64_t partial_sum_bytes = cuda_workspace_bytes - offsets_bytes;

  // With an empty `launch`, no kernel is fused.
  CudaKernels(const Driver& driver, c10::Device device, Launch launch);

  using TorchKernels::view;

  void set_workspace(Tensor bytes);
  void use(AttentionLibraries libraries) { libraries_ = std::move(libraries); }

  // Takes the name of a kernel's method. Returns false if that kernel was not fused.
  bool stop_fusing(std::string_view kernel) { return fused_.erase(kernel) > 0; }
  bool fuses_all() const;

#include "backend/kernel_list.inc"

  void add_and_norm(Tensor out, Tensor x, Tensor residual, Tensor weight,
                    Normalization rule) override;
  void norm_and_rotate(Tensor out, Tensor x, Tensor weight, Normalization rule,
                       Tensor table) override;
  void merge_attention(AttentionOutputs merged, Tensor values, Tensor log_sum_exp) override;
  void lone_attention(AttentionOutputs out, Tensor staging, AttentionInputs block) override;
  void lone_attention_backward(AttentionGradients gradients, Tensor d_values, AttentionOutputs out,
                               AttentionInputs block) override;

 private:
  class DeltaRule;
  class MatmulAttention;

  // A list of sample offsets on the device, with the host's record of what it holds.
  struct Offsets {
    Tensor words;
    std::array<int32_t, flash_samples_a_call + 1> known;
  };

  // `outputs` are the further tensors that a backward call reads.
  std::vector<AttentionCall> calls_of(const AttentionInputs& block,
                                      std::initializer_list<Tensor> outputs = {}) const;
  const AttentionOperator& operator_for(const AttentionInputs& block,
                                        const AttentionCall& call) const;
  at::Tensor heads_of(Tensor tensor, Span rows, int64_t head_dim) const;
  at::Tensor write_offsets(Offsets& offsets, std::span<const int32_t> boundaries);
  Operands operands_of(const AttentionInputs& block, const AttentionCall& call);
  // The results of both are contiguous.
  Attended attend(const AttentionInputs& block, const AttentionCall& call);
  std::array<at::Tensor, 3> attend_backward(Tensor d_values, AttentionOutputs merged,
                                            const AttentionInputs& block,
                                            const AttentionCall& call);

  bool runs_by_matmuls(const AttentionInputs& block) const;
  void attend_by_matmuls(AttentionOutputs merged, const AttentionInputs& block);
  void attend_backward_by_matmuls(AttentionGradients gradients, Tensor d_values,
                                  AttentionOutputs merged, const AttentionInputs& block);

  bool is_plain(std::string_view kernel) const { return !fused_.contains(kernel); }
  template <typename Arguments>
  void start(int64_t blocks, Arguments arguments);
  void sum_columns(Tensor sums, Tensor in, Write write);
  Tensor partial_sums(int64_t rows, int64_t columns) const;

  const Driver& driver_;
  Launch launch_;
  std::set<std::string_view> fused_;
  AttentionLibraries libraries_;
  Tensor partial_sums_;
  Offsets query_offsets_{};
  Offsets key_offsets_{};
};

}  // namespace longtune::cuda
