#pragma once

#include <memory>

#include "backend/backend.h"

namespace longtune {

// PyTorch's operators on the CPU. Given float64 tensors, it is the reference for every other back
// end. `threads` is set for all of PyTorch in this process.
std::unique_ptr<Backend> make_torch_backend(int threads);

}  // namespace longtune
