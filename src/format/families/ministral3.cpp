#include <nlohmann/json.hpp>

#include "core/layout.h"
#include "format/families/llama_like.h"
#include "format/rotary_scaling.h"

namespace longtune::families {
namespace {

constexpr const char* growth_key = "llama_4_scaling_beta";

Json with_default_scaling(const Fields& config) {
  Json complete = config.json();
  if (config.has("rope_parameters") || config.is_set("rope_scaling")) return complete;
  complete["rope_parameters"] = {{"rope_type", "yarn"}, {"rope_theta", 1e6},
                                 {"factor", 16.0},      {original_positions_key, 16384},
                                 {"mscale", 1.0},       {"mscale_all_dim", 1.0},
                                 {growth_key, 0.1}};
  return complete;
}

// Mistral with YaRN, whose queries grow with their position.
ModelConfig read_ministral3(const Fields& config) {
  const Json complete = with_default_scaling(config);
  const Fields parameters = rotary_parameters_of({complete, config.source()});
  Json plain = complete;
  if (Json& scaling = plain[rotary_parameters_key({complete, config.source()})];
      scaling.is_object()) {
    scaling.erase(growth_key);
    scaling.erase("max_position_embeddings");  // Transformers writes this copy, and never reads it.
  }
  ModelConfig model = read_llama_like(
      {plain, config.source()},
      {.positions = 262144,
       .key_heads = 8,
       .head_dim = 128,
       .padding_token = 11,
       .norm_epsilon = 1e-5,
       .sizes = {
           .vocabulary = 131072, .hidden = 4096, .mlp_width = 14336, .layers = 34, .heads = 32}});
  note_ignored(model, config, {"attention_bias", "mlp_bias"});
  place_window_everywhere(model, config, read_window(config, {}));
  Rotary& rotary = model.rotaries[0];
  rotary.query_growth = parameters.number(growth_key);
  if (rotary.query_growth < 0 || rotary.query_growth > 100)
    parameters.reject(growth_key, "must be from 0 to 100");
  const bool is_outside =
      config.has(original_positions_key) && rotary.scaled && rope_type_of(parameters) != "linear";
  rotary.original_positions =
      (is_outside ? config : parameters).integer(original_positions_key, 1, most_tokens);
  return model;
}

// The queries' growth is part of the model, although it is written among the scaling's fields.
Json with_ministral3_scaling(const Fields& config, const Fields& asked) {
  const Json complete = with_default_scaling(config);
  const Fields before{complete, config.source()};
  const Fields parameters = rotary_parameters_of(before);
  Json wanted = asked.json();
  wanted.erase(growth_key);
  if (!asked.has(original_positions_key))
    wanted[original_positions_key] = parameters.at(original_positions_key);
  Json changed = with_rotary_scaling(before, {wanted, asked.source()});
  changed[rotary_parameters_key(before)][growth_key] =
      (asked.has(growth_key) ? asked : parameters).number(growth_key);
  return changed;
}

}  // namespace

extern const Family ministral3{.model_type = "ministral3",
                               .class_prefix = "Ministral3",
                               .read_config = read_ministral3,
                               .with_scaling = with_ministral3_scaling};

}  // namespace longtune::families
