#include "format/rotary.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/layout.h"
#include "core/text.h"
#include "format/rotary_scaling.h"

namespace longtune {
namespace {

constexpr const char* older_key = "rope_scaling";
constexpr const char* newer_key = "rope_parameters";
constexpr const char* theta_key = "rope_theta";

bool is_partial(const Fields& fields) { return fields.number(partial_rotation_key, 1) != 1; }

void refuse_partial_rotation(const Fields& fields) {
  if (is_partial(fields))
    fields.reject(partial_rotation_key, "only rotating whole heads is supported");
}

// Where whole heads turn, Transformers reads the factor only for a scaling, and then fails.
void review_partial_rotation(const Fields& config, const Fields& parameters,
                             std::vector<std::string>& ignored) {
  const std::string type = rope_type_of(parameters);
  const bool is_inside = parameters.has(partial_rotation_key);
  if (type == "proportional" && is_inside) return;
  const Fields& rotation = is_inside ? parameters : config;
  if (type != "default") refuse_partial_rotation(rotation);
  if (is_partial(rotation)) ignored.emplace_back(partial_rotation_key);
}

// What Transformers makes of both spellings, for one type of layer.
Json parameters_of_layer_type(const Fields& config, const char* layer_type) {
  Json parameters{{"rope_type", "default"}};
  if (config.has(newer_key) && config.object(newer_key).has(layer_type))
    parameters = config.object(newer_key).object(layer_type).json();
  if (std::string_view{layer_type} != full_layer_type) return parameters;
  if (config.has(older_key)) parameters.update(config.object(older_key).json());
  if (config.has(theta_key) && !parameters.contains(theta_key))
    parameters[theta_key] = config.at(theta_key);
  return parameters;
}

// A typing error in an option is not ignored, as a config's extra field is.
void check_asked(const Fields& asked) {
  for (const std::string& key : foreign_rope_keys(asked, usual_rope_types))
    asked.reject(key, fmt::format("the rope_type {} has no such field", rope_type_of(asked)));
  refuse_partial_rotation(asked);
  scaled_rotary(asked, usual_rope_types,
                {.columns = 2,
                 .theta = asked.positive(theta_key, usual_rope_theta),
                 .original_positions = asked.positive(original_positions_key, 1)});
}

int64_t yarn_reach(const Fields& asked, double original_positions) {
  const double reach = std::round(asked.number("factor") * original_positions);
  if (reach >= 1 && reach <= most_tokens) return std::llround(reach);
  refuse("{}: a factor of {} on {} positions gives {}, but a model has from 1 to {}.",
         asked.source(), asked.number("factor"), original_positions, reach, grouped(most_tokens));
}

}  // namespace

// Where both are there, Transformers takes rope_scaling.
std::string rotary_parameters_key(const Fields& config) {
  return !config.is_set(older_key) && config.is_set(newer_key) ? newer_key : older_key;
}

Fields rotary_parameters_of(const Fields& config) {
  static const Json none = Json::object();
  const std::string key = rotary_parameters_key(config);
  return config.is_set(key) ? config.object(key) : Fields{none, config.source()};
}

Rotary read_rotary(const Fields& config, const RotaryDefaults& model,
                   std::vector<std::string>& ignored) {
  const Fields parameters = rotary_parameters_of(config);
  for (const std::string& key : foreign_rope_keys(parameters, model.types)) {
    if (key.ends_with("_attention"))
      parameters.reject(key, "this model_type has no rotation for each type of layer");
    ignored.push_back(fmt::format("{} in {}", shown(key), rotary_parameters_key(config)));
  }
  review_partial_rotation(config, parameters, ignored);
  // Transformers prefers the inner theta, and the outer positions.
  const auto positions = static_cast<double>(model.trained_positions);
  return scaled_rotary(
      parameters, model.types,
      {.columns = model.head_dim,
       .theta = parameters.positive(theta_key, config.positive(theta_key, model.theta)),
       .original_positions = config.positive(
           original_positions_key, parameters.positive(original_positions_key, positions))});
}

Rotary read_rotary_of_layer_type(const Fields& config, const char* layer_type,
                                 const RotaryDefaults& model, std::vector<std::string>& ignored) {
  const Json merged = parameters_of_layer_type(config, layer_type);
  const Fields parameters{merged,
                          fmt::format("{}, the rotation of {}", config.source(), layer_type)};
  for (const std::string& key : foreign_rope_keys(parameters, model.types))
    ignored.push_back(fmt::format("{} in the rotation of {}", shown(key), layer_type));
  review_partial_rotation(config, parameters, ignored);
  return scaled_rotary(parameters, model.types,
                       {.columns = model.head_dim,
                        .theta = parameters.positive(theta_key, model.theta),
                        .original_positions = parameters.positive(
                            original_positions_key, static_cast<double>(model.trained_positions))});
}

bool has_rotary_scaling(const Fields& config) {
  const Fields parameters = rotary_parameters_of(config);
  return rope_type_of(parameters.has(full_layer_type) ? parameters.object(full_layer_type)
                                                      : parameters) != "default";
}

Json with_rotary_scaling(const Fields& config, const Fields& asked) {
  check_asked(asked);
  const Fields before = rotary_parameters_of(config);
  Json changed = config.json();
  Json parameters = asked.json();
  parameters["rope_type"] = rope_type_of(asked);
  const auto inherit = [&](const Fields& from, const char* field) {
    if (asked.has(field) || !from.contains(field)) return;
    from.positive(field, 1);
    parameters[field] = from.json()[field];
  };
  inherit(before, theta_key);
  if (rope_type_of(before) == rope_type_of(asked))
    inherit(config.has(original_positions_key) ? config : before, original_positions_key);
  // Other programs read the model's reach from max_position_embeddings.
  const char* const reach_key = "max_position_embeddings";
  if (rope_type_of(asked) == "yarn" && config.has(reach_key)) {
    if (parameters[original_positions_key].is_null())
      parameters[original_positions_key] = config.integer(reach_key, 1, most_tokens);
    changed[reach_key] = yarn_reach(asked, parameters[original_positions_key].get<double>());
  }
  if (config.has(original_positions_key) &&
      !parameters.value(original_positions_key, Json{}).is_null())
    changed[original_positions_key] = parameters[original_positions_key];
  changed[rotary_parameters_key(config)] = parameters;
  return changed;
}

Json with_rotary_scaling_of_full_layers(const Fields& config, const Fields& asked) {
  // The full layers alone are a model with one rotation.
  Json alone = config.json();
  alone.erase(original_positions_key);
  alone[older_key] = parameters_of_layer_type(config, full_layer_type);
  Json changed = with_rotary_scaling({alone, config.source()}, asked);
  if (config.has(newer_key)) {
    changed[newer_key][full_layer_type] = changed[older_key];
    changed.erase(older_key);
  }
  return changed;
}

}  // namespace longtune
