#include <nlohmann/json.hpp>

#include "core/layout.h"
#include "format/families/llama_like.h"
#include "format/rotary_scaling.h"

namespace longtune::families {
namespace {

// The first columns of each head turn, and LongRoPE is the only scaling.
void read_phi3_rotary(ModelConfig& model, const Fields& config) {
  static constexpr std::array<std::string_view, 2> types{"default", "longrope"};
  const Fields given = rotary_parameters_of(config);
  Json renamed = given.json();
  if (const std::string type = rope_type_of(given); type == "su" || type == "yarn")
    renamed["rope_type"] = "longrope";
  const Fields parameters{renamed, given.source()};
  for (const std::string& key : foreign_rope_keys(parameters, types))
    model.ignored.push_back(fmt::format("{} in {}", shown(key), rotary_parameters_key(config)));

  const int64_t columns =
      turning_columns(config, parameters, model.layers[0].attention().head_dim, 1);

  // Transformers prefers the outer positions, even where they are only its default.
  const int64_t original = config.integer(original_positions_key, 2, most_tokens, 4096);
  if (parameters.integer(original_positions_key, 1, most_tokens, original) != original)
    model.ignored.push_back(
        fmt::format("{} in {}", original_positions_key, rotary_parameters_key(config)));
  model.rotaries = {scaled_rotary(
      parameters, types,
      {.columns = columns,
       .theta = parameters.positive("rope_theta", config.positive("rope_theta", usual_rope_theta)),
       .original_positions = static_cast<double>(original),
       .trained_positions = model.trained_positions})};
}

// Mistral with one matrix for queries, keys and values, and one for the MLP's gate and up.
ModelConfig read_phi3(const Fields& config) {
  ModelConfig model = read_without_rotary(
      config,
      {.positions = 4096,
       .padding_token = 32000,
       .norm_epsilon = 1e-5,
       .sizes = {
           .vocabulary = 32064, .hidden = 3072, .mlp_width = 8192, .layers = 32, .heads = 32}});
  note_ignored(model, config, {"attention_bias", "mlp_bias", "lm_head_bias", "embd_pdrop"});
  place_window_everywhere(model, config, read_window(config, {}));
  for (LayerSpec& layer : model.layers) {
    layer.attention().is_fused = true;
    layer.mlp().is_fused = true;
  }
  read_phi3_rotary(model, config);
  return model;
}

}  // namespace

extern const Family phi3{.model_type = "phi3",
                         .class_prefix = "Phi3",
                         .read_config = read_phi3,
                         .with_scaling = nullptr,
                         .dropout_key = "resid_pdrop"};

}  // namespace longtune::families
