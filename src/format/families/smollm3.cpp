#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/layout.h"
#include "format/families/llama_like.h"

namespace longtune::families {
namespace {

// Despite its name, no_rope_layers has a 1 for each layer that does rotate.
std::vector<bool> read_which_layers_rotate(const Fields& config, int64_t layers) {
  std::vector<bool> rotates;
  const char* const key = "no_rope_layers";
  if (!config.has(key)) {
    const int64_t interval = config.integer("no_rope_layer_interval", 1, most_tokens, 4);
    for (int64_t index = 0; index < layers; ++index) rotates.push_back((index + 1) % interval != 0);
    return rotates;
  }
  const Json& listed = config.at(key);
  const auto is_bit = [](const Json& entry) { return entry == 0 || entry == 1; };
  if (!listed.is_array() || std::ssize(listed) < layers || !std::ranges::all_of(listed, is_bit))
    config.reject(key, "must have a 0 or a 1 for each layer");
  for (const Json& entry : listed) rotates.push_back(entry == 1);
  return rotates;
}

// Llama, in which some layers have no rotary embedding. If there is a window, it is in those.
ModelConfig read_smollm3(const Fields& config) {
  ModelConfig model = read_llama_like(config, {.positions = 32768,
                                               .key_heads = 4,
                                               .rope_theta = 2e6,
                                               .tied_embeddings = true,
                                               .padding_token = 128004});
  read_attention_bias(model, config);
  read_mlp_bias(model, config);
  const std::vector<bool> rotates = read_which_layers_rotate(config, model.layer_count());
  for (int64_t index = 0; index < model.layer_count(); ++index) {
    if (!rotates[index]) model.layers[index].attention().rotary.reset();
  }
  const Window window =
      config.flag("use_sliding_window", false) ? read_window(config, {}) : Window{};
  place_window(model, config, window, [&](int64_t index) { return !rotates[index]; });
  return model;
}

}  // namespace

extern const Family smollm3{
    .model_type = "smollm3", .class_prefix = "SmolLM3", .read_config = read_smollm3};

}  // namespace longtune::families
