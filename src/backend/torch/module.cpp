#include "backend/cuda/cuda_backend.h"
#include "backend/torch/torch_backend.h"

// All that liblongtune_torch.so exports. The caller owns the back ends.
extern "C" {

[[gnu::visibility("default")]] longtune::Backend* longtune_make_torch_backend(int threads) {
  return longtune::make_torch_backend(threads).release();
}

[[gnu::visibility("default")]] longtune::Backend* longtune_make_cuda_backend(
    const longtune::CudaRequest& request) {
  return longtune::make_cuda_backend(request).release();
}
}
