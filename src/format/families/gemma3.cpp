#include "core/layout.h"
#include "format/families/gemma_like.h"

namespace longtune::families {
namespace {

// Gemma with a norm on each head of queries and keys. Five layers of six have a window, and a
// rotary embedding of their own.
ModelConfig read_gemma3_text(const Fields& config) {
  ModelConfig model = read_gemma_like(config, {.vocabulary = 262208, .positions = 131072});
  read_query_scalar(model, config);
  Window window = read_window(config);
  if (const char* const key = "use_bidirectional_attention"; config.flag(key, false)) {
    model.non_causal_key = key;
    if (window) window = *window / 2 + 1;  // The config's window then spans both sides.
  }
  place_window_between_full_layers(model, config, window,
                                   config.integer("sliding_window_pattern", 1, most_tokens, 6));
  for (LayerSpec& layer : model.layers) layer.attention().head_norms = {model.final_norm};
  model.logit_cap = read_soft_cap(config, "final_logit_softcapping");
  read_rotaries_by_layer_type(
      model, config, {.theta = config.positive("rope_local_base_freq", 1e4)}, {.theta = 1e6});
  return model;
}

}  // namespace

extern const Family gemma3_text{.model_type = "gemma3_text",
                                .class_prefix = "Gemma3",
                                .read_config = read_gemma3_text,
                                .with_scaling = with_rotary_scaling_of_full_layers};

}  // namespace longtune::families
