#include "backend/torch/torch_backend.h"

#include <ATen/Parallel.h>

#include "backend/host_backend.h"
#include "backend/torch/torch_kernels.h"

namespace longtune {
namespace {

class TorchBackend final : public HostBackend {
 public:
  Traits traits() const override {
    return {.plain_row_kernels = true, .plain_matmuls = true, .attention = {plain_attention}};
  }
  Kernels& kernels() override { return kernels_; }

 private:
  TorchKernels kernels_{c10::kCPU};
};

}  // namespace

std::unique_ptr<Backend> make_torch_backend(int threads) {
  at::set_num_threads(threads);
  return std::make_unique<TorchBackend>();
}

}  // namespace longtune
