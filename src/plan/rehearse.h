#pragma once

#include "backend/rehearsal.h"
#include "train/trainer.h"

namespace longtune {

struct Rehearsed {
  Footprint footprint;
  Tally step;
};

// Runs one rank's real trainer on a back end that only counts, for a step on samples of these
// lengths. Evaluating, loading and saving take no memory beyond that. For generation it runs the
// real generator, until sequences of these lengths are answered.
Rehearsed rehearse(const Job& job, const Layout& layout, Traits traits,
                   std::span<const int64_t> lengths, Rank rank = {}, Loops loops = Loops::folded);

// Every buffer is taken at capacity, so the shortest step shows the memory of all. No rank takes
// more than the first, but for the second and the last of a pipeline.
Footprint footprint_of(const Job& job, const Layout& layout, Traits traits);

}  // namespace longtune
