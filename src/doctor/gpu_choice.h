#pragma once

#include "doctor/visibility.h"

namespace longtune {

// What is asked of a host's GPUs.
struct GpuWish {
  std::optional<int64_t> ranks;  // all usable cards, without a value
  bool is_strict = false;        // A card that would be skipped counts as a fault.
  bool on_one_host = true;
  // The CUDA release of the installed PyTorch: empty for a CPU build, and without a value unknown.
  std::optional<std::string> torch_cuda;
};

// The GPUs that a run takes, and all that is wrong with any.
struct GpuChoice {
  std::vector<int64_t> ordinals;  // CUDA's, for each rank of the host
  bool lacks_peer_to_peer = false;
  // The variables that the run must set.
  std::vector<std::pair<std::string, std::string>> settings;
  Problems problems;
};

GpuChoice choose_gpus(const Survey& survey, const Visibility& visibility, const GpuWish& wish);

}  // namespace longtune
