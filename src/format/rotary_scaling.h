#pragma once

#include <span>

#include "format/rotary.h"

// The formula of each rope_type. `parameters` is one object that names its type, wherever in a
// config.json it came from.
namespace longtune {

inline constexpr const char* original_positions_key = "original_max_position_embeddings";
inline constexpr const char* partial_rotation_key = "partial_rotary_factor";

// A rotary embedding before its scaling.
struct UnscaledRotary {
  int64_t columns = 0;  // that turn, in each head
  double theta = usual_rope_theta;
  double original_positions = 1;
  int64_t trained_positions = 1;
};

std::string rope_type_of(const Fields& parameters);
// How many of a head's columns turn, in a family that follows partial_rotary_factor. That may be
// among the parameters or at the top of the config.
int64_t turning_columns(const Fields& config, const Fields& parameters, int64_t head_dim,
                        double usual_share);
// Refuses a type that is not among `types`.
Rotary scaled_rotary(const Fields& parameters, RopeTypes types, const UnscaledRotary& unscaled);
// The keys that are set, and that the parameters' type has no use for.
std::vector<std::string> foreign_rope_keys(const Fields& parameters, RopeTypes types);

}  // namespace longtune
