#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/layout.h"
#include "format/families/hybrids/qwen_rotary.h"
#include "format/families/mixtures/qwen_moe.h"

namespace longtune::families {
namespace {

constexpr const char* linear_layer_type = "linear_attention";

// The draft layer for speculative decoding, and the vision tower. Transformers' text classes pass
// over both.
constexpr std::array<std::string_view, 2> draft_and_vision{"mtp.", "model.visual."};

DeltaNetSpec read_delta_net(const Fields& config, double norm_epsilon) {
  const auto read_dim = [&](const char* key) {
    return config.integer(key, 1, DeltaHeads::largest_dim, 128);
  };
  const DeltaHeads heads{.key_heads = config.integer("linear_num_key_heads", 1, most_heads, 16),
                         .value_heads = config.integer("linear_num_value_heads", 1, most_heads, 32),
                         .key_dim = read_dim("linear_key_head_dim"),
                         .value_dim = read_dim("linear_value_head_dim")};
  if (heads.value_heads % heads.key_heads != 0) {
    refuse("{}: linear_num_value_heads is {}, but must be a multiple of linear_num_key_heads, {}.",
           config.source(), heads.value_heads, heads.key_heads);
  }
  return {.heads = heads,
          .taps = config.integer("linear_conv_kernel_dim", 2, ConvolutionInputs::most_taps, 4),
          .norm = {norm_epsilon}};
}

// For each layer, whether it is a delta rule.
std::vector<bool> read_linear_layers(const Fields& config, size_t layers) {
  if (config.has("layer_types")) return read_layer_types(config, layers, linear_layer_type);
  const int64_t interval = config.integer("full_attention_interval", 1, most_tokens, 4);
  std::vector<bool> is_linear(layers);
  for (int64_t index = 0; index < std::ssize(is_linear); ++index)
    is_linear[index] = (index + 1) % interval != 0;
  return is_linear;
}

// Published configs spell out some things that Transformers does anyway. Only another value asks
// for something.
void note_ignored_unless(ModelConfig& model, const Fields& config, const char* key,
                         std::initializer_list<Json> usual) {
  if (config.has(key) && std::ranges::count(usual, config.at(key)) == 0)
    model.ignored.emplace_back(key);
}

// Qwen3 with gates on its attention, and a delta rule in place of most of that. All norms but the
// delta rule's add 1 to their weights.
ModelConfig read_hybrid(const Fields& config, Defaults defaults, bool is_grouped_by_heads = false) {
  defaults.positions = 32768;
  defaults.head_dim = 256;
  ModelConfig model = read_without_rotary(config, defaults);
  note_ignored(model, config, {"use_sliding_window"});
  note_ignored_unless(model, config, "attn_output_gate", {true});
  note_ignored_unless(model, config, "output_gate_type", {"silu", "swish"});
  read_attention_bias(model, config);
  model.rotaries = {read_qwen_hybrid_rotary(model, config, model.layers[0].attention().head_dim)};
  model.final_norm.offset = 1;
  DeltaNetSpec delta_net = read_delta_net(config, model.final_norm.epsilon);
  delta_net.is_grouped_by_heads = is_grouped_by_heads;
  const std::vector<bool> is_linear = read_linear_layers(config, model.layers.size());
  for (size_t index = 0; index < model.layers.size(); ++index) {
    LayerSpec& layer = model.layers[index];
    layer.around_mixer = {.before = NormSpec{"input_layernorm", model.final_norm}};
    layer.around_feed_forward = {.before = NormSpec{"post_attention_layernorm", model.final_norm}};
    layer.attention().head_norms = {model.final_norm};
    layer.attention().has_gates = true;
    if (is_linear[index]) layer.mixer = delta_net;
  }
  return model;
}

ModelConfig read_qwen3_5(const Fields& config) {
  ModelConfig model = read_hybrid(
      config,
      {.key_heads = 4,
       .sizes = {
           .vocabulary = 248320, .hidden = 4096, .mlp_width = 12288, .layers = 32, .heads = 16}});
  note_ignored(model, config, {"mlp_bias"});
  return model;
}

// Every layer has experts and a shared expert, so no MLP keeps the width that it is given here.
ModelConfig read_qwen3_5_moe(const Fields& config) {
  ModelConfig model = read_hybrid(
      config,
      {.key_heads = 2,
       .sizes = {.vocabulary = 248320, .hidden = 2048, .mlp_width = 1, .layers = 40, .heads = 16}});
  note_ignored(model, config, {"mlp_only_layers"});
  note_ignored_unless(model, config, "decoder_sparse_step", {1});
  note_ignored_unless(model, config, "norm_topk_prob", {true});
  place_experts_everywhere(model, config,
                           {.count = {"num_experts", 256},
                            .chosen = {"num_experts_per_tok", 8},
                            .width = {"moe_intermediate_size", 512}},
                           qwen_experts(true));
  const SharedExpertSpec both{read_qwen_shared_expert(config, 512), *model.experts()};
  for (LayerSpec& layer : model.layers) layer.feed_forward = both;
  return model;
}

ModelConfig read_qwen3_next(const Fields& config) {
  ModelConfig model = read_hybrid(
      config,
      {.key_heads = 2,
       .sizes =
           {.vocabulary = 151936, .hidden = 2048, .mlp_width = 5632, .layers = 48, .heads = 16}},
      /*is_grouped_by_heads=*/true);
  place_qwen_experts(model, config,
                     {.count = {"num_experts", 512},
                      .chosen = {"num_experts_per_tok", 10},
                      .width = {"moe_intermediate_size", 512}},
                     read_qwen_shared_expert(config, 512), /*normalizes=*/true);
  return model;
}

}  // namespace

extern const Family qwen3_5_text{.model_type = "qwen3_5_text",
                                 .class_prefix = "Qwen3_5",
                                 .read_config = read_qwen3_5,
                                 .with_scaling = with_qwen_hybrid_scaling,
                                 .carried_prefixes = draft_and_vision,
                                 .may_keep_multimodal_names = true,
                                 .stops_at_tokenizers_end = true};
extern const Family qwen3_5_moe_text{.model_type = "qwen3_5_moe_text",
                                     .class_prefix = "Qwen3_5Moe",
                                     .read_config = read_qwen3_5_moe,
                                     .with_scaling = with_qwen_hybrid_scaling,
                                     .expert_files = qwen_expert_files,
                                     .carried_prefixes = draft_and_vision,
                                     .may_keep_multimodal_names = true,
                                     .stops_at_tokenizers_end = true};
extern const Family qwen3_next{.model_type = "qwen3_next",
                               .class_prefix = "Qwen3Next",
                               .read_config = read_qwen3_next,
                               .with_scaling = with_qwen_hybrid_scaling,
                               .expert_files = qwen_expert_files,
                               .carried_prefixes = std::span{draft_and_vision}.first(1)};

}  // namespace longtune::families
