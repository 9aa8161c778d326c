#include "format/families/llama_like.h"

namespace longtune::families {
namespace {

Defaults olmo_defaults() {
  return {.padding_token = 1,
          .norm_epsilon = 1e-5,
          .sizes = {
              .vocabulary = 50304, .hidden = 4096, .mlp_width = 11008, .layers = 32, .heads = 32}};
}

// Llama with its norms after the blocks, and a norm over all heads of queries and of keys.
void change_to_olmo(ModelConfig& model, const Fields& config) {
  note_ignored(model, config, {"mlp_bias", "clip_qkv"});
  read_attention_bias(model, config);
  const Normalization norm = model.final_norm;
  for (LayerSpec& layer : model.layers) {
    layer.attention().head_norms = {.rule = norm, .spans_all_heads = true};
    layer.around_mixer = {.after = NormSpec{"post_attention_layernorm", norm}};
    layer.around_feed_forward = {.after = NormSpec{"post_feedforward_layernorm", norm}};
  }
}

ModelConfig read_olmo2(const Fields& config) {
  ModelConfig model = read_llama_like(config, olmo_defaults());
  change_to_olmo(model, config);
  ignore_window(model, config);
  return model;
}

// Three layers of four have a window, and a rotary embedding of their own.
ModelConfig read_olmo3(const Fields& config) {
  ModelConfig model = read_without_rotary(config, olmo_defaults());
  change_to_olmo(model, config);
  place_window_between_full_layers(model, config, read_window(config), 4);
  const RotaryDefaults rotary{.theta = 5e5};
  read_rotaries_by_layer_type(model, config, rotary, rotary);
  return model;
}

}  // namespace

extern const Family olmo2{
    .model_type = "olmo2", .class_prefix = "Olmo2", .read_config = read_olmo2};
extern const Family olmo3{.model_type = "olmo3",
                          .class_prefix = "Olmo3",
                          .read_config = read_olmo3,
                          .with_scaling = with_rotary_scaling_of_full_layers};

}  // namespace longtune::families
