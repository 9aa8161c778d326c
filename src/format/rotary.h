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

// From either spelling of a config.json: `rope_theta` with `rope_scaling`, or `rope_parameters`.
Rotary read_rotary(const Fields& config, int64_t head_dim, int64_t trained_positions);

// Puts `scaling` in place of the config's own, in the config's spelling.
void override_rotary_scaling(Json& config, const Json& scaling);

}  // namespace longtune
