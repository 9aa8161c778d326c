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
// Adds to `ignored` the fields that have no effect in Transformers.
Rotary read_rotary(const Fields& config, int64_t head_dim, int64_t trained_positions,
                   std::vector<std::string>& ignored);

// The config, with `asked` in place of its own scaling and in its spelling. A fault in `asked` is
// named as that one's.
Json with_rotary_scaling(const Fields& config, const Fields& asked);
bool has_rotary_scaling(const Fields& config);

}  // namespace longtune
