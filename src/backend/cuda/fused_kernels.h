#pragma once

#include <functional>
#include <set>
#include <string>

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
};

}  // namespace longtune::cuda
