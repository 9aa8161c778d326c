#pragma once

#include "backend/rehearsal.h"
#include "generate/model_runner.h"
#include "generate/turns.h"

namespace longtune {

struct Rehearsed {
  Footprint footprint;
  Tally step;
  std::vector<Stretch> update;  // if the optimizer is on the host
  KernelShapes shapes;
};

inline Tally without_traffic(Tally tally) {
  tally.overlapped = tally.blocking = {};
  return tally;
}

// Runs one rank's real trainer on a back end that only counts, for a step on samples of these
// lengths. Evaluating, loading and saving need no further memory. For generation it runs the
// real generator, until sequences of these lengths are answered.
Rehearsed rehearse(const Job& job, const Layout& layout, const Traits& traits,
                   std::span<const int64_t> lengths, Rank rank = {}, Loops loops = Loops::folded);

// Every buffer is taken at capacity, so the shortest step shows the memory of all. It is that of
// the fullest rank. For a job with rounds it covers both turns.
Footprint footprint_of(const Job& job, const Layout& layout, const Traits& traits);
// Without any generating between the steps.
Footprint footprint_of_own_work(const Job& job, const Layout& layout, const Traits& traits);

// Of the fullest rank.
struct TurnMemory {
  Footprint arenas;  // with the weights and the optimizer's state
  int64_t cache_bytes = 0;
};
TurnMemory memory_of(const GenerationTurn& turn, const Job& steps, const Layout& training,
                     const Traits& traits);

// The work of generating a round of typical answers, and of one forward pass over samples of these
// lengths, for a job with rounds.
Tally rehearse_round(const Job& job, const Layout& layout, const Traits& traits, Rank rank);
Tally rehearse_scoring(const Job& job, const Layout& layout, const Traits& traits,
                       std::span<const int64_t> lengths, Rank rank);

// What the job's kernels are called with, when one device holds the whole model.
KernelShapes kernel_shapes_of(const Job& job, const Traits& traits);

// Arenas that have room for either.
Footprint larger_arenas(const Footprint& a, const Footprint& b);

// Whether more steps follow a generation, which decides if the optimizer's state stays in memory.
enum class Afterwards { training_goes_on, training_is_over };

// The memory for training and then generating on the same weights. The jobs `can_share_weights`.
Footprint footprint_of_turns(const Job& training, const Layout& training_layout,
                             const Job& generation, const Layout& generation_layout,
                             Afterwards afterwards, const Traits& traits);

}  // namespace longtune
