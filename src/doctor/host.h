#pragma once

#include <optional>

#include "core/file.h"
#include "doctor/problem.h"

namespace longtune {

// What the host has for a run.
struct HostRoom {
  int64_t free_bytes = 0;
  std::optional<int64_t> limit_bytes;     // of its container
  int64_t shared_memory_bytes = 0;        // free in /dev/shm
  std::optional<int64_t> lockable_bytes;  // without a value, all
  bool has_infiniband = false;

  static HostRoom here();
};

struct HostWish {
  int64_t ranks = 1;
  bool on_gpus = false;
  bool lacks_peer_to_peer = false;
  bool avoids_infiniband = false;
  bool avoids_shared_memory = false;
};

Problems host_problems(const HostRoom& room, const HostWish& wish);

// Whether the folder's disk lacks the room for `what`, and then `remedy` is another way out.
std::optional<Problem> disk_problem(const Path& folder, int64_t needed_bytes, std::string_view what,
                                    std::string_view remedy);

}  // namespace longtune
