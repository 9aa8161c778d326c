#pragma once

#include <functional>
#include <span>
#include <vector>

#include "batch/zigzag.h"
#include "format/token_store.h"

namespace longtune {

// Samples end to end, with no padding, that go through the layers together. It may have none.
class PackedSequence {
 public:
  // `members` are indices into the step's samples.
  PackedSequence(std::span<const Sample> step, std::vector<int64_t> members, const Layout& layout);

  std::span<const int64_t> members() const { return members_; }
  // Member m is the tokens [boundaries[m], boundaries[m + 1]).
  std::span<const int64_t> boundaries() const { return boundaries_; }
  const Zigzag& zigzag() const { return zigzag_; }

 private:
  std::vector<int64_t> members_;
  std::vector<int64_t> boundaries_;
  Zigzag zigzag_;
};

// The relative cost of a sample of so many tokens.
using Cost = std::function<double(int64_t)>;

// Packs a step's samples, and returns the sequences of one data-parallel rank. All ranks get
// equally many, and those that run side by side cost about the same; the first rank's cost the
// most. Each run of `together` samples stays in one sequence, which must have room for it.
std::vector<PackedSequence> pack_samples(int64_t data_rank, std::span<const Sample> step,
                                         const Layout& layout, const Cost& cost,
                                         int64_t together = 1);

// The most tokens that one rank holds of all its packed sequences, in a step of `step_tokens`.
int64_t most_held_of_step(int64_t step_tokens, const Layout& layout);
// The same, counted in tiles.
int64_t most_tiles_of_step(int64_t step_tokens, const Layout& layout);

}  // namespace longtune
