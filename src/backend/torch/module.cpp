#include "backend/torch/torch_backend.h"

// All that liblongtune_torch.so exports. The caller owns the back end.
extern "C" [[gnu::visibility("default")]] longtune::Backend* longtune_make_torch_backend(
    int threads) {
  return longtune::make_torch_backend(threads).release();
}
