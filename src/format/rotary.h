#pragma once

#include <array>
#include <cstdint>
#include <span>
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

// The values of rope_type that a family takes.
using RopeTypes = std::span<const std::string_view>;
inline constexpr std::array<std::string_view, 4> usual_rope_types{"default", "linear", "llama3",
                                                                  "yarn"};

// As layer_types and rope_parameters spell them.
inline constexpr const char* full_layer_type = "full_attention";
inline constexpr const char* sliding_layer_type = "sliding_attention";

// What the rest of the model says about its rotary embedding.
struct RotaryDefaults {
  int64_t head_dim = 0;
  int64_t trained_positions = 0;
  std::optional<double> theta = usual_rope_theta;  // where the config names none
  RopeTypes types = usual_rope_types;
};

// The object that holds the scaling, in either spelling of a config.json: `rope_scaling` beside
// `rope_theta`, or `rope_parameters`. It is empty if there is neither.
std::string rotary_parameters_key(const Fields& config);
Fields rotary_parameters_of(const Fields& config);

// For a model with one rotation, of whole heads. These add to `ignored` the fields that have no
// effect in Transformers.
Rotary read_rotary(const Fields& config, const RotaryDefaults& model,
                   std::vector<std::string>& ignored);
// For a model with a rotation for each type of layer. The older spelling's `rope_scaling` and
// `rope_theta` are those of the full layers.
Rotary read_rotary_of_layer_type(const Fields& config, const char* layer_type,
                                 const RotaryDefaults& model, std::vector<std::string>& ignored);

// The config, with `asked` in place of its own scaling and in its spelling. A fault in `asked` is
// named as that one's.
Json with_rotary_scaling(const Fields& config, const Fields& asked);
// The same for a model with a rotation for each type of layer. A window never reaches further.
Json with_rotary_scaling_of_full_layers(const Fields& config, const Fields& asked);
bool has_rotary_scaling(const Fields& config);

}  // namespace longtune
