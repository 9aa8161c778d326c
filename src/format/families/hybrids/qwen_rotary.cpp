#include "format/families/hybrids/qwen_rotary.h"

#include <nlohmann/json.hpp>

#include "format/rotary_scaling.h"

namespace longtune::families {
namespace {

// They are part of the model, although they are written among the scaling's fields.
constexpr std::array own_fields{partial_rotation_key, "mrope_section", "mrope_interleaved"};

Json without_own_fields(const Fields& parameters) {
  Json rest = parameters.json();
  for (const char* key : own_fields) rest.erase(key);
  return rest;
}

}  // namespace

// The columns that turn do so as a whole head of their size would.
Rotary read_qwen_hybrid_rotary(ModelConfig& model, const Fields& config, int64_t head_dim) {
  const Fields parameters = rotary_parameters_of(config);
  const double usual_share = config.contains(partial_rotation_key) ? 1 : 0.25;  // A null means all.
  const int64_t columns = turning_columns(config, parameters, head_dim, usual_share);
  Json whole = without_own_fields(config);
  whole[rotary_parameters_key(config)] = without_own_fields(parameters);
  if (rotary_parameters_key(config) != "rope_parameters") whole.erase("rope_parameters");
  return read_rotary({whole, config.source()},
                     {.head_dim = columns, .trained_positions = model.trained_positions},
                     model.ignored);
}

Json with_qwen_hybrid_scaling(const Fields& config, const Fields& asked) {
  const Fields before = rotary_parameters_of(config);
  Json changed = with_rotary_scaling(config, {without_own_fields(asked), asked.source()});
  if (asked.positive(partial_rotation_key, 1) > 1)
    asked.reject(partial_rotation_key, "must be at most 1");
  for (const char* key : own_fields) {
    const Fields& holder = asked.has(key) ? asked : before;
    if (holder.has(key)) changed[rotary_parameters_key(config)][key] = holder.at(key);
  }
  return changed;
}

}  // namespace longtune::families
