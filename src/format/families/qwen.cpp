// The first generation of Qwen computes what Qwen2 does. It spells its config and its tensors'
// names differently, and stores queries, keys and values as one tensor.

#include <nlohmann/json.hpp>

#include "format/families/family.h"

namespace longtune::families {
namespace {

using Renaming = std::pair<std::string_view, std::string_view>;

// Each pair is its own spelling and that of Qwen2.
constexpr std::array<Renaming, 10> qwen_names{{
    {"transformer.wte.", "model.embed_tokens."},
    {"transformer.ln_f.", "model.norm."},
    {"transformer.h.", "model.layers."},
    {".ln_1.", ".input_layernorm."},
    {".ln_2.", ".post_attention_layernorm."},
    {".attn.c_attn.", ".self_attn.q_proj."},
    {".attn.c_proj.", ".self_attn.o_proj."},
    {".mlp.w1.", ".mlp.up_proj."},
    {".mlp.w2.", ".mlp.gate_proj."},
    {".mlp.c_proj.", ".mlp.down_proj."},
}};

std::string replaced_in(std::string name, std::string_view from, std::string_view to) {
  const size_t at = name.find(from);
  return at == std::string::npos ? name : name.replace(at, from.size(), to);
}

bool mentions(const StoredTensor& tensor, std::string_view part) {
  return tensor.name.find(part) != std::string::npos;
}

// Its dynamic NTK and log-n scaling act only outside training, and only past seq_length.
Json as_qwen2_config(const Fields& config) {
  constexpr int64_t most = 1 << 30;
  for (const char* key :
       {"attn_dropout_prob", "emb_dropout_prob", "use_cache_quantization", "quantization_config",
        "visual", "audio", "rope_scaling", "rope_parameters"}) {
    if (config.is_set(key)) config.reject(key, "longtune does not support that in this family");
  }
  for (const char* key : {"no_bias", "scale_attn_weights"}) {
    if (!config.flag(key, true)) config.reject(key, "only true is supported");
  }
  if (config.number("rotary_pct", 1) != 1)
    config.reject("rotary_pct", "only whole heads can be rotated");
  const int64_t heads = config.integer("num_attention_heads", 1, most);
  return {{"model_type", "qwen2"},
          {"vocab_size", config.at("vocab_size")},
          {"hidden_size", config.at("hidden_size")},
          {"intermediate_size", config.integer("intermediate_size", 2, most) / 2},
          {"num_hidden_layers", config.at("num_hidden_layers")},
          {"num_attention_heads", heads},
          {"num_key_value_heads", heads},
          {"head_dim",
           config.integer("kv_channels", 1, most, config.integer("hidden_size", 1, most) / heads)},
          {"rms_norm_eps", config.positive("layer_norm_epsilon", 1e-6)},
          {"rope_theta", config.positive("rotary_emb_base", 10000)},
          {"max_position_embeddings", config.integer("seq_length", 1, most, 8192)},
          {"tie_word_embeddings", config.flag("tie_word_embeddings", false)},
          {"dtype", config.text("dtype", config.text("torch_dtype", "bfloat16"))}};
}

std::vector<StoredTensor> as_qwen2_tensors(const StoredTensor& tensor) {
  if (!tensor.name.starts_with("transformer.")) return {tensor};
  StoredTensor view = tensor;
  for (const auto& [own, later] : qwen_names) view.name = replaced_in(view.name, own, later);
  if (!mentions(tensor, ".c_attn.") || tensor.shape.empty() || tensor.shape[0] % 3 != 0)
    return {view};
  view.shape[0] /= 3;
  std::vector<StoredTensor> thirds;
  for (const std::string_view part : {"q_proj", "k_proj", "v_proj"}) {
    thirds.emplace_back(view).name = replaced_in(view.name, "q_proj", part);
    view.offset += view.size() * size_of(view.dtype);
  }
  return thirds;
}

std::vector<StoredTensor> as_first_qwen_tensors(const std::vector<StoredTensor>& tensors) {
  std::vector<StoredTensor> found;
  for (StoredTensor tensor : tensors) {
    if (mentions(tensor, ".k_proj.") || mentions(tensor, ".v_proj.")) continue;
    if (mentions(tensor, ".q_proj.")) tensor.shape[0] *= 3;
    for (const auto& [own, later] : qwen_names) tensor.name = replaced_in(tensor.name, later, own);
    found.push_back(tensor);
  }
  return found;
}

ModelConfig read_qwen(const Fields& config) {
  return read_model_config({as_qwen2_config(config), config.source()});
}

}  // namespace

extern const Family qwen{.model_type = "qwen",
                         .read_config = read_qwen,
                         .with_scaling = nullptr,
                         .from_disk = as_qwen2_tensors,
                         .to_disk = as_first_qwen_tensors};

}  // namespace longtune::families
