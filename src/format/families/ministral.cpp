#include "format/families/llama_like.h"

namespace longtune::families {
namespace {

// Mistral, whose window is only in the layers that layer_types lists.
ModelConfig read_ministral(const Fields& config) {
  ModelConfig model = read_llama_like(
      config,
      {.positions = 131072,
       .key_heads = 8,
       .sizes = {
           .vocabulary = 32000, .hidden = 4096, .mlp_width = 14336, .layers = 32, .heads = 32}});
  note_ignored(model, config, {"attention_bias", "mlp_bias"});
  place_window(model, config, read_window(config), [](int64_t /*index*/) { return true; });
  return model;
}

}  // namespace

extern const Family ministral{
    .model_type = "ministral", .class_prefix = "Ministral", .read_config = read_ministral};

}  // namespace longtune::families
