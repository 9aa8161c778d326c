#include "format/families/gemma_like.h"

namespace longtune::families {
namespace {

// Gemma with soft caps on attention's scores and on the logits, and a window in every other layer.
ModelConfig read_gemma2(const Fields& config) {
  const char* const cap_key = "attn_logit_softcapping";
  ModelConfig model =
      read_gemma_like(config, {.vocabulary = 256000, .positions = 8192, .own_keys = {cap_key}});
  // Its effect in Transformers depends on the implementation of attention.
  if (config.is_set("use_bidirectional_attention"))
    config.reject("use_bidirectional_attention", "longtune does not support that in this family");
  read_query_scalar(model, config);
  place_window_between_full_layers(model, config, read_window(config), 2);
  for (LayerSpec& layer : model.layers)
    layer.attention().soft_cap = read_soft_cap(config, cap_key, 50);
  model.logit_cap = read_soft_cap(config, "final_logit_softcapping", 30);
  model.rotaries = {read_rotary(config,
                                {.head_dim = model.layers[0].attention().head_dim,
                                 .trained_positions = model.trained_positions},
                                model.ignored)};
  return model;
}

}  // namespace

extern const Family gemma2{
    .model_type = "gemma2", .class_prefix = "Gemma2", .read_config = read_gemma2};

}  // namespace longtune::families
