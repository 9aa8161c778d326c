#include "format/families/llama_like.h"

namespace longtune::families {
namespace {

// Llama with biases on queries, keys and values.
ModelConfig read_qwen2(const Fields& config) {
  ModelConfig model = read_llama_like(config, {.positions = 32768, .key_heads = 32});
  note_ignored(model, config, {"mlp_bias"});
  read_window_of_later_layers(model, config);
  for (LayerSpec& layer : model.layers) layer.attention().query_key_value_bias = true;
  return model;
}

}  // namespace

extern const Family qwen2{
    .model_type = "qwen2", .class_prefix = "Qwen2", .read_config = read_qwen2};

}  // namespace longtune::families
