#pragma once

#include <cstdint>
#include <vector>

#include "format/json.h"

namespace longtune {

// A model's rotary position embedding, with its scaling worked in.
struct Rotary {
  // Radians a position, for each pair of the columns that turn. Those are the first of each head.
  std::vector<double> frequencies;
  double scale = 1;  // on the cosines and sines (YaRN)
  bool scaled = false;
  // LongRoPE: a sample that is longer than `original_positions` has these frequencies instead.
  std::vector<double> long_frequencies;
  // Ministral 3, whose whole heads turn: the query at position p is multiplied by
  // 1 + query_growth * ln(1 + floor(p / original_positions)).
  double query_growth = 0;
  int64_t original_positions = 1;
};

inline constexpr double usual_rope_theta = 10000;

// What the rest of the model says about its rotary embedding.
struct RotaryDefaults {
  int64_t head_dim = 0;
  int64_t trained_positions = 0;
  double theta = usual_rope_theta;  // where the config names none
};

// From either spelling of a config.json: `rope_theta` with `rope_scaling`, or `rope_parameters`.
// Adds to `ignored` the fields that have no effect in Transformers.
Rotary read_rotary(const Fields& config, const RotaryDefaults& model,
                   std::vector<std::string>& ignored);

// The config, with `asked` in place of its own scaling and in its spelling. A fault in `asked` is
// named as that one's.
Json with_rotary_scaling(const Fields& config, const Fields& asked);
bool has_rotary_scaling(const Fields& config);

}  // namespace longtune
