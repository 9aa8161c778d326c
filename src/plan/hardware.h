#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/rehearsal.h"

namespace longtune {

// For estimating time. All are a second's worth, but the last.
struct Speeds {
  double gemm_operations;
  double attention_operations;
  double kernel_bytes;
  double copied_bytes;
  double seconds_a_launch;

  double seconds(const Tally& tally) const;
};

// What a plan is made for.
struct Hardware {
  std::string name;
  Traits traits;
  Speeds speeds{};
  std::vector<int64_t> tile_sizes;  // worth trying, the largest first
  int64_t device_bytes = 0;
  int64_t device_reserve_bytes = 0;  // a GPU's context and the code that libraries load
  int64_t host_bytes = 0;
  int64_t host_reserve_bytes = 0;  // the interpreter and its libraries
  // Where the device's memory is the host's: what both arenas may take together.
  std::optional<int64_t> shared_bytes;

  bool is_cpu() const { return shared_bytes.has_value(); }
};

// With the memory that is free now.
Hardware this_cpu(int threads, Traits traits);
Hardware this_gpu(const Card& card, Traits traits);

}  // namespace longtune
