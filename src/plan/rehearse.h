#pragma once

#include "backend/rehearsal.h"
#include "train/trainer.h"

namespace longtune {

struct Rehearsed {
  Footprint footprint;
  Tally step;
  KernelShapes shapes;
};

// Runs one rank's real trainer on a back end that only counts, for a step on samples of these
// lengths. Evaluating, loading and saving take no memory beyond that. For generation it runs the
// real generator, until sequences of these lengths are answered.
Rehearsed rehearse(const Job& job, const Layout& layout, const Traits& traits,
                   std::span<const int64_t> lengths, Rank rank = {}, Loops loops = Loops::folded);

// Every buffer is taken at capacity, so the shortest step shows the memory of all. No rank takes
// more than the first, but for the second and the last of a pipeline.
Footprint footprint_of(const Job& job, const Layout& layout, const Traits& traits);

// What the job's kernels are called with, when one device holds the whole model.
KernelShapes kernel_shapes_of(const Job& job, const Traits& traits);

}  // namespace longtune
