#pragma once

#include <string>
#include <string_view>

namespace longtune::cuda {

// The text of the fused kernels, as it was when longtune was built.
std::string_view fused_source();

// The fused kernels as a cubin for one compute capability (86 for sm86), from the cache folder or
// else from the NVRTC that came with PyTorch. Needs no GPU. A cache that cannot be read or written
// costs only time. Throws Error if there is no NVRTC or it cannot compile for that card.
std::string fused_cubin(int capability, const std::string& cache_folder);

}  // namespace longtune::cuda
