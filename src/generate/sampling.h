#pragma once

#include <cstdint>
#include <span>

namespace longtune {

// How the next token is chosen. The steps and their order are those of Transformers.
struct Sampling {
  double repetition_penalty = 1;
  double temperature = 0;  // 0 takes the likeliest token
  int64_t top_k = 0;       // 0 for all
  double top_p = 1;
  double min_p = 0;

  // A function of its arguments alone, so neither the batch nor the layout changes an answer. It
  // overwrites the logits, and fails if they hold NaN.
  int32_t choose(std::span<float> logits, std::span<const int32_t> so_far, uint64_t key) const;
};

}  // namespace longtune
