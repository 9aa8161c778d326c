#pragma once

#include "backend/rehearsal.h"
#include "train/trainer.h"

namespace longtune {

struct Rehearsed {
  Footprint footprint;
  Tally step;
};

// Runs the real trainer on a back end that only counts: one step on samples of these lengths, and
// then an evaluation. Loading and saving take no memory beyond the trainer's.
Rehearsed rehearse(const Job& job, const Layout& layout, Traits traits,
                   std::span<const int64_t> lengths, Loops loops = Loops::folded);

// Every buffer is taken at capacity, so the shortest step shows the memory of all.
Footprint footprint_of(const Job& job, const Layout& layout, Traits traits);

}  // namespace longtune
