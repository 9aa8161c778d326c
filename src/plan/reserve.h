#pragma once

#include "model/architecture.h"
#include "plan/hardware.h"
#include "train/job.h"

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
// For a job with rounds, this also covers generating and a round's answers.
Reserve reserve_for(const Job& job, const KernelShapes& shapes, const Layout& layout,
                    const Hardware& hardware, int64_t host_arena_bytes);

}  // namespace longtune
