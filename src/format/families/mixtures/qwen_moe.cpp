#include "format/families/mixtures/qwen_moe.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/layout.h"

namespace longtune::families {
namespace {

// The indices of the layers that have experts. The others keep their MLP.
std::vector<size_t> sparse_layers(const ModelConfig& model, const Fields& config,
                                  const CountKey& count) {
  const char* const key = "mlp_only_layers";
  const Json dense = config.has(key) ? config.at(key) : Json::array();
  const auto is_index = [](const Json& entry) { return entry.is_number_integer() && entry >= 0; };
  if (!dense.is_array() || !std::all_of(dense.begin(), dense.end(), is_index))
    config.reject(key, "must be a list of layers' indices");
  const auto is_zero = [&](const char* name) {
    return name != nullptr && config.has(name) && config.at(name) == 0;
  };
  if (is_zero(count.name) || is_zero(count.alias)) return {};
  const auto step = static_cast<size_t>(config.integer("decoder_sparse_step", 1, most_tokens, 1));
  std::vector<size_t> sparse;
  for (size_t index = step - 1; index < model.layers.size(); index += step) {
    if (std::find(dense.begin(), dense.end(), index) == dense.end()) sparse.push_back(index);
  }
  return sparse;
}

Window read_qwen_window(const Fields& config) {
  return config.flag("use_sliding_window", false) ? read_window(config) : Window{};
}

// Qwen2 with experts, beside a shared expert that has a gate of its own. Its window goes to other
// layers than Qwen2's does.
ModelConfig read_qwen2_moe(const Fields& config) {
  ModelConfig model =
      read_llama_like(config, {.positions = 32768, .key_heads = 16, .sizes = {.mlp_width = 5632}});
  place_window(model, config, read_qwen_window(config), [&](int64_t index) {
    return index % 2 == 0 && index < config.integer("max_window_layers", 0, most_tokens, 28);
  });
  for (LayerSpec& layer : model.layers)
    layer.attention().query_key_value_bias = config.flag("qkv_bias", true);
  place_qwen_experts(model, config,
                     {.count = {"num_experts", 60},
                      .chosen = {"num_experts_per_tok", 4},
                      .width = {"moe_intermediate_size", 1408}},
                     read_qwen_shared_expert(config, 5632));
  return model;
}

// Qwen3 with experts. If it has a window, all layers do.
ModelConfig read_qwen3_moe(const Fields& config) {
  ModelConfig model =
      read_llama_like(config, {.positions = 32768, .key_heads = 4, .sizes = {.mlp_width = 6144}});
  read_attention_bias(model, config);
  place_window_everywhere(model, config, read_qwen_window(config));
  for (LayerSpec& layer : model.layers) layer.attention().head_norms = {model.final_norm};
  place_qwen_experts(model, config,
                     {.count = {"num_experts", 128, "num_local_experts"},
                      .chosen = {"num_experts_per_tok", 8},
                      .width = {"moe_intermediate_size", 768}});
  return model;
}

}  // namespace

ExpertsSpec qwen_experts(bool normalizes) {
  return {.name = "mlp.experts", .router = {.name = "mlp.gate", .normalizes = normalizes}};
}

MlpSpec read_qwen_shared_expert(const Fields& config, int64_t usual_width) {
  return {.width = config.integer("shared_expert_intermediate_size", 1, widest, usual_width),
          .name = "mlp.shared_expert",
          .output_gate = "mlp.shared_expert_gate"};
}

void place_qwen_experts(ModelConfig& model, const Fields& config, const ExpertKeys& keys,
                        const std::optional<MlpSpec>& shared, bool normalizes) {
  note_ignored(model, config, {"mlp_bias"});
  const std::vector<size_t> sparse = sparse_layers(model, config, keys.count);
  if (sparse.empty()) return;
  const ExpertsSpec experts = read_expert_sizes(
      model, config, keys, qwen_experts(config.flag("norm_topk_prob", normalizes)));
  for (const size_t index : sparse) {
    model.layers[index].feed_forward =
        shared ? FeedForwardSpec{SharedExpertSpec{*shared, experts}} : experts;
  }
  read_balance_coefficient(model, config);
}

extern const Family qwen2_moe{.model_type = "qwen2_moe",
                              .class_prefix = "Qwen2Moe",
                              .read_config = read_qwen2_moe,
                              .expert_files = qwen_expert_files};
extern const Family qwen3_moe{.model_type = "qwen3_moe",
                              .class_prefix = "Qwen3Moe",
                              .read_config = read_qwen3_moe,
                              .expert_files = qwen_expert_files};

}  // namespace longtune::families
