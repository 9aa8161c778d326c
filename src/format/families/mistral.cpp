#include "format/families/llama_like.h"

namespace longtune::families {
namespace {

// Llama with a sliding window in every layer, and without biases.
ModelConfig read_mistral(const Fields& config) {
  ModelConfig model = read_llama_like(config, {.positions = 131072, .key_heads = 8});
  note_ignored(model, config, {"attention_bias", "mlp_bias"});
  place_window(model, config, read_window(config), [](int64_t /*index*/) { return true; });
  return model;
}

}  // namespace

extern const Family mistral{
    .model_type = "mistral", .class_prefix = "Mistral", .read_config = read_mistral};

}  // namespace longtune::families
