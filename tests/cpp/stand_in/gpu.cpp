#include "stand_in/gpu.h"

#include <algorithm>

namespace longtune::stand_in {

// Never destroyed, since PyTorch frees tensors while the process ends.
Gpu& gpu() {
  static Gpu& only = *new Gpu;
  return only;
}

bool is_broken(std::string_view kernel) {
  const std::vector<std::string>& broken = gpu().settings.broken;
  return std::any_of(broken.begin(), broken.end(),
                     [&](const std::string& start) { return kernel.starts_with(start); });
}

}  // namespace longtune::stand_in
