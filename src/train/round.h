#pragma once

#include <vector>

#include "core/file.h"
#include "objective/summaries.h"

namespace longtune {

// A checkpoint has this file if its round of GRPO has steps left.
inline constexpr std::string_view round_file = "round.cbor";

// The completions that GRPO has generated at one time, with all that their steps need beside the
// prompts.
struct Round {
  struct Completion {
    std::vector<int32_t> ids;
    bool ended = false;  // with a stop token, which is its last id
    double advantage = 0;
    // As in `ScoredCompletion`.
    std::vector<double> old;
    std::vector<double> reference;
  };

  std::vector<Completion> completions;  // group by group
  Metrics metrics;                      // of their lengths and rewards
  double temperature = 1;               // of their log-probabilities
};

Round read_round(const Path& path);
void write_round(const Path& path, const Round& round);

}  // namespace longtune
