#include "format/families/gemma_like.h"

#include <cmath>

namespace longtune::families {
namespace {

Gate read_gemma_activation(ModelConfig& model, const Fields& config) {
  const char* const key = "hidden_activation";
  const std::string name = config.text(key, "gelu_pytorch_tanh");
  if (config.text("hidden_act", name) != name) model.ignored.emplace_back("hidden_act");
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Gate::gelu_tanh;
  if (name == "silu" || name == "swish") return Gate::silu;
  config.reject(key, "only gelu_pytorch_tanh and silu are supported");
}

}  // namespace

ModelConfig read_gemma_like(const Fields& config, const GemmaDefaults& defaults) {
  std::vector<std::string_view> own_keys = defaults.own_keys;
  own_keys.insert(own_keys.end(),
                  {"hidden_act", "final_logit_softcapping", "use_bidirectional_attention"});
  ModelConfig model = read_without_rotary(config, {.positions = defaults.positions,
                                                   .key_heads = 4,
                                                   .head_dim = 256,
                                                   .tied_embeddings = true,
                                                   .padding_token = 0,
                                                   .sizes = {.vocabulary = defaults.vocabulary,
                                                             .hidden = 2304,
                                                             .mlp_width = 9216,
                                                             .layers = defaults.layers,
                                                             .heads = 8},
                                                   .own_keys = own_keys});
  note_ignored(model, config, {"mlp_bias"});
  read_attention_bias(model, config);
  model.embedding_scale = std::sqrt(static_cast<double>(model.hidden));
  model.rounds_embedding_scale = true;
  model.final_norm.offset = defaults.norm_offset;
  const Normalization norm = model.final_norm;
  const Gate activation = read_gemma_activation(model, config);
  for (LayerSpec& layer : model.layers) {
    layer.mlp().activation = activation;
    layer.around_mixer = {.before = NormSpec{"input_layernorm", norm},
                          .after = NormSpec{"post_attention_layernorm", norm}};
    layer.around_feed_forward = {.before = NormSpec{"pre_feedforward_layernorm", norm},
                                 .after = NormSpec{"post_feedforward_layernorm", norm}};
  }
  return model;
}

void read_query_scalar(ModelConfig& model, const Fields& config) {
  const double scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  for (LayerSpec& layer : model.layers) layer.attention().scale = scale;
}

double read_soft_cap(const Fields& config, const char* key, double if_absent) {
  if (!config.contains(key)) return if_absent;
  return config.has(key) ? config.positive(key) : 0;
}

}  // namespace longtune::families
