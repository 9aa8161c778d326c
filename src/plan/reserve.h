#pragma once

#include "model/architecture.h"
#include "plan/hardware.h"

namespace longtune {

// The memory that a run needs outside its arenas.
struct Reserve {
  // What PyTorch's operators allocate while they run. It is part of a GPU's reserve, and on a CPU
  // of the host's.
  int64_t temporaries = 0;
  int64_t device = 0;
  int64_t host = 0;  // of one rank
};

// The temporaries are bounded by the tile size, whatever the length of the samples.
Reserve reserve_for(const Architecture& model, const KernelShapes& shapes, const Layout& layout,
                    const Hardware& hardware, int64_t host_arena_bytes);

}  // namespace longtune
