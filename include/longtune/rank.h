#pragma once

#include <cstdint>

namespace longtune {

// A process's place among those of a run, each of which drives one device. The ranks of a host have
// consecutive indices.
struct Rank {
  int64_t index = 0;
  int64_t count = 1;
  int64_t local_index = 0;  // on its host
  int64_t local_count = 1;
};

}  // namespace longtune
