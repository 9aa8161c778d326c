#include "format/families/hybrids/unsupported.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "format/multimodal.h"

namespace longtune::families {
namespace {

struct Unsupported {
  std::string_view lack;
  std::vector<std::string_view> type_prefixes;
  // Any of these gives away a relative under another model_type.
  std::vector<std::string> keys = {};
};

const std::vector<Unsupported>& known_architectures() {
  static const std::vector<Unsupported> all{
      {"Qwen4, which adds several residual streams and sparse attention to "
       "Qwen3.5",
       {"qwen4"}},
      {"DeepSeek V4's compressed attention", {"deepseek_v4"}},
      {"DeepSeek's latent attention (MLA), which that model has",
       {"deepseek_v2", "deepseek_v3", "glm4_moe_lite", "glm_moe_dsa", "kimi_k2", "kimi_linear",
        "longcat_flash", "minicpm3", "mistral4", "mistral_large4"},
       {"kv_lora_rank"}},
      {"Mamba and its hybrids, whose layers are state-space models",
       {"bamba", "falcon_h1", "falcon_mamba", "granitemoehybrid", "jamba", "mamba", "nemotron_h",
        "zamba"},
       {"mamba_d_state", "ssm_state_size"}},
  };
  return all;
}

}  // namespace

void refuse_known_architecture(const Fields& config) {
  const std::string type = config.text("model_type");
  const auto begins_type = [&](std::string_view prefix) { return type.starts_with(prefix); };
  const auto is_set = [&](const std::string& key) {
    const bool has_text = config.has(text_config_key) && config.at(text_config_key).is_object();
    return config.is_set(key) || (has_text && config.object(text_config_key).is_set(key));
  };
  for (const auto& [lack, type_prefixes, keys] : known_architectures()) {
    if (std::ranges::any_of(type_prefixes, begins_type) || std::ranges::any_of(keys, is_set))
      config.reject("model_type", "longtune does not support " + std::string{lack});
  }
}

}  // namespace longtune::families
