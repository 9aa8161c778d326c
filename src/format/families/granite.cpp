#include "format/families/llama_like.h"

namespace longtune::families {
namespace {

// Llama with four constant factors: on the embedding, on attention's scores (in place of
// 1 / sqrt(head_dim)), on each block's output, and on the logits.
ModelConfig read_granite(const Fields& config) {
  ModelConfig model = read_llama_like(config);
  ignore_window(model, config);
  read_attention_bias(model, config);
  read_mlp_bias(model, config);
  model.embedding_scale = config.positive("embedding_multiplier", 1);
  model.logit_scale = 1 / config.positive("logits_scaling", 1);
  const double residual_scale = config.positive("residual_multiplier", 1);
  for (LayerSpec& layer : model.layers) {
    layer.attention().scale = config.positive("attention_multiplier", 1);
    layer.around_mixer.scale = residual_scale;
    layer.around_feed_forward.scale = residual_scale;
  }
  return model;
}

}  // namespace

extern const Family granite{
    .model_type = "granite", .class_prefix = "Granite", .read_config = read_granite};

}  // namespace longtune::families
