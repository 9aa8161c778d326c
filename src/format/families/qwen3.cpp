#include "format/families/llama_like.h"

namespace longtune::families {
namespace {

// Llama with a norm on each head of queries and keys.
ModelConfig read_qwen3(const Fields& config) {
  ModelConfig model =
      read_llama_like(config, {.positions = 32768, .key_heads = 32, .head_dim = 128});
  note_ignored(model, config, {"mlp_bias"});
  read_attention_bias(model, config);
  read_window_of_later_layers(model, config);
  for (LayerSpec& layer : model.layers) layer.attention().head_norms = {model.final_norm};
  return model;
}

}  // namespace

extern const Family qwen3{
    .model_type = "qwen3", .class_prefix = "Qwen3", .read_config = read_qwen3};

}  // namespace longtune::families
