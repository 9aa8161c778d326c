#pragma once

#include <cstdint>
#include <vector>

#include "format/json.h"

namespace longtune {

// A model's rotary position embedding, with its scaling worked in.
struct Rotary {
  std::vector<double> frequencies;  // radians a position, one for each pair of a head's columns
  double scale = 1;                 // on the cosines and sines (YaRN)
  bool scaled = false;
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
