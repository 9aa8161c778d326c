#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/rehearsal.h"
#include "parallel/team.h"

namespace longtune {

// For estimating one device's time. All are a second's worth, but the last two.
struct Speeds {
  double gemm_operations;
  double attention_operations;
  double kernel_bytes;
  double copied_bytes;
  Traffic sent_bytes;
  double seconds_a_launch;
  double overlap;  // the share of transfers that computing can hide

  double seconds(const Tally& tally) const;
};

// What a plan is made for.
struct Hardware {
  std::string name;
  Traits traits;
  Speeds speeds{};
  std::vector<int64_t> tile_sizes;  // worth trying, the largest first
  int64_t devices = 1;
  int64_t devices_a_host = 1;
  int64_t device_bytes = 0;
  int64_t device_reserve_bytes = 0;  // a GPU's context, and what libraries take
  int64_t host_bytes = 0;            // for all ranks of a host
  int64_t host_reserve_bytes = 0;    // a rank's interpreter and its libraries
  // Where the devices' memory is the host's: what all its arenas may take together.
  std::optional<int64_t> shared_bytes;

  bool is_cpu() const { return shared_bytes.has_value(); }
  Rank first_rank() const { return {0, devices, 0, devices_a_host}; }
};

// The ranks that a plan is for.
struct Crew {
  int64_t devices = 1;
  int64_t devices_a_host = 1;
  bool started = true;  // If not, what they will take to start is estimated.
};

// With the memory that is free now.
Hardware this_cpu(int threads, Traits traits, Crew crew = {});
Hardware this_gpu(const Card& card, Traits traits, Crew crew = {});

// What every rank has at least, so that all make the same plan.
Hardware common_to(const Team& team, Hardware own);

}  // namespace longtune
