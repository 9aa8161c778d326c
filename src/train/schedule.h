#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace longtune {

enum class Decay {
  linear,
  cosine,
  constant,
  constant_with_warmup,
  polynomial,
  inverse_sqrt,
  by_epoch
};
inline constexpr std::array<std::string_view, 7> decay_names{
    "linear",     "cosine",       "constant", "constant_with_warmup",
    "polynomial", "inverse_sqrt", "by_epoch"};

// The learning rate over a run, as Transformers' schedulers of the same names set it.
struct Schedule {
  Decay decay = Decay::linear;
  double peak_rate = 0;
  int64_t warmup_steps = 0;
  int64_t steps = 0;
  int64_t steps_per_epoch = 1;
  double factor = 1;  // for each epoch, in the last kind of schedule, from llama-recipes

  // Steps count from 1, so the first of a warm-up has rate 0.
  double rate_at(int64_t step) const;
};

}  // namespace longtune
