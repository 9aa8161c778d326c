#include "backend/cuda/cuda_backend.h"
#include "backend/torch/torch_backend.h"
#include "backend/torch/torch_network.h"

// All that liblongtune_torch.so exports. The caller owns what they return.
extern "C" {

[[gnu::visibility("default")]] longtune::Backend* longtune_make_torch_backend(int threads) {
  return longtune::make_torch_backend(threads).release();
}

[[gnu::visibility("default")]] longtune::Backend* longtune_make_cuda_backend(
    const longtune::CudaRequest& request) {
  return longtune::make_cuda_backend(request).release();
}

[[gnu::visibility("default")]] longtune::Network* longtune_make_network(const std::string& group,
                                                                        longtune::Rank rank,
                                                                        int card) {
  return longtune::make_torch_network(group, rank, card).release();
}

[[gnu::visibility("default")]] longtune::SharedStore* longtune_make_shared_store(
    const std::string& group) {
  return longtune::make_torch_shared_store(group).release();
}
}
