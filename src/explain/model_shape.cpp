#include "explain/model_shape.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "explain/log_excerpt.h"

namespace longtune::logs {
namespace {

// If one name contains another, the longer name must come first.
// clang-format off
constexpr std::array<PublicModel, 35> public_table{{
  //                                                 vocab  hidden    MLP layers heads keys size tied
  {"meta-llama/Llama-3.2-1B",            "llama",   {128256, 2048,  8192, 16, 32,  8,  64, true}},
  {"meta-llama/Llama-3.2-3B",            "llama",   {128256, 3072,  8192, 28, 24,  8, 128, true}},
  {"meta-llama/Llama-3.1-8B",            "llama",   {128256, 4096, 14336, 32, 32,  8, 128}},
  {"meta-llama/Llama-3.1-70B",           "llama",   {128256, 8192, 28672, 80, 64,  8, 128}},
  {"meta-llama/Llama-3.3-70B",           "llama",   {128256, 8192, 28672, 80, 64,  8, 128}},
  {"meta-llama/Llama-3-8B",              "llama",   {128256, 4096, 14336, 32, 32,  8, 128}},
  {"meta-llama/Llama-3-70B",             "llama",   {128256, 8192, 28672, 80, 64,  8, 128}},
  {"meta-llama/Llama-2-7b",              "llama",   { 32000, 4096, 11008, 32, 32, 32, 128}},
  {"meta-llama/Llama-2-13b",             "llama",   { 32000, 5120, 13824, 40, 40, 40, 128}},
  {"meta-llama/Llama-2-70b",             "llama",   { 32000, 8192, 28672, 80, 64,  8, 128}},
  {"codellama/CodeLlama-7b",             "llama",   { 32016, 4096, 11008, 32, 32, 32, 128}},
  {"huggyllama/llama-7b",                "llama",   { 32000, 4096, 11008, 32, 32, 32, 128}},
  {"huggyllama/llama-13b",               "llama",   { 32000, 5120, 13824, 40, 40, 40, 128}},
  {"TinyLlama/TinyLlama-1.1B",           "llama",   { 32000, 2048,  5632, 22, 32,  4,  64}},
  {"deepseek-ai/deepseek-llm-7b",        "llama",   {102400, 4096, 11008, 30, 32, 32, 128}},
  {"deepseek-ai/deepseek-math-7b",       "llama",   {102400, 4096, 11008, 30, 32, 32, 128}},
  {"HuggingFaceTB/SmolLM2-135M",         "llama",   { 49152,  576,  1536, 30,  9,  3,  64, true}},
  {"mistralai/Mistral-7B-v0.3",          "mistral", { 32768, 4096, 14336, 32, 32,  8, 128}},
  {"mistralai/Mistral-7B-Instruct-v0.3", "mistral", { 32768, 4096, 14336, 32, 32,  8, 128}},
  {"mistralai/Mistral-7B",               "mistral", { 32000, 4096, 14336, 32, 32,  8, 128}},
  {"HuggingFaceH4/zephyr-7b-beta",       "mistral", { 32000, 4096, 14336, 32, 32,  8, 128}},
  {"Qwen/Qwen1.5-14B",                   "qwen2",   {152064, 5120, 13696, 40, 40, 40, 128}},
  {"Qwen/Qwen2-7B",                      "qwen2",   {152064, 3584, 18944, 28, 28,  4, 128}},
  {"Qwen/Qwen2.5-0.5B",                  "qwen2",   {151936,  896,  4864, 24, 14,  2,  64, true}},
  {"Qwen/Qwen2.5-1.5B",                  "qwen2",   {151936, 1536,  8960, 28, 12,  2, 128, true}},
  {"Qwen/Qwen2.5-3B",                    "qwen2",   {151936, 2048, 11008, 36, 16,  2, 128, true}},
  {"Qwen/Qwen2.5-7B",                    "qwen2",   {152064, 3584, 18944, 28, 28,  4, 128}},
  {"Qwen/Qwen2.5-14B",                   "qwen2",   {152064, 5120, 13824, 48, 40,  8, 128}},
  {"Qwen/Qwen2.5-32B",                   "qwen2",   {152064, 5120, 27648, 64, 40,  8, 128}},
  {"Qwen/Qwen3-0.6B",                    "qwen3",   {151936, 1024,  3072, 28, 16,  8, 128, true}},
  {"Qwen/Qwen3-4B",                      "qwen3",   {151936, 2560,  9728, 36, 32,  8, 128, true}},
  {"Qwen/Qwen3-8B",                      "qwen3",   {151936, 4096, 12288, 36, 32,  8, 128}},
  {"google/gemma-2-9b",                  "gemma2",  {256000, 3584, 14336, 42, 16,  8, 256, true}},
  {"google/gemma-3-1b",                  "gemma3",  {262144, 1152,  6912, 26,  4,  1, 256, true}},
  {"microsoft/Phi-3-mini",               "phi3",    { 32064, 3072,  8192, 32, 32, 32,  96}},
}};
// clang-format on

// People write Llama-3.1-8B, llama3_1_8b and LLaMA3.1-8b.
std::string without_separators(std::string_view name) {
  std::string letters = squeezed(name);
  std::erase_if(letters,
                [](char letter) { return letter == '-' || letter == '_' || letter == '.'; });
  return letters;
}

// Reads a dimension from the first of `keys` that the config has.
int64_t dimension(const Fields& config, std::initializer_list<const char*> keys,
                  std::optional<int64_t> otherwise = {}) {
  const auto* key = std::ranges::find_if(keys, [&](const char* one) { return config.has(one); });
  return config.integer(key == keys.end() ? *keys.begin() : *key, 1, 1 << 24, otherwise);
}

void read_experts(ModelShape& shape, const Fields& config) {
  const char* const key = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  if (!config.is_set(key) || !config.flag("enable_moe_block", true)) return;
  shape.experts = dimension(config, {key});
  // Gemma 4 keeps its MLP beside the experts.
  shape.shared_width = config.integer("shared_expert_intermediate_size", 0, 1 << 24,
                                      config.has("enable_moe_block") ? shape.intermediate : 0);
  shape.intermediate = dimension(config, {"moe_intermediate_size"}, shape.intermediate);
}

// Qwen3.5 and its relatives.
void read_linear_attention(ModelShape& shape, const Fields& config) {
  if (!config.has("linear_num_value_heads")) return;
  const auto width = [&](const char* heads, const char* each) {
    return config.integer(heads, 1, 1 << 12, 16) * config.integer(each, 1, 1 << 12, 128);
  };
  shape.has_gates = true;
  shape.linear_rows = 2 * width("linear_num_key_heads", "linear_key_head_dim") +
                      3 * width("linear_num_value_heads", "linear_value_head_dim") +
                      2 * dimension(config, {"linear_num_value_heads"});
  shape.linear_layers =
      config.has("layer_types")
          ? std::ranges::count(config.texts("layer_types"), "linear_attention")
          : shape.layers - shape.layers / dimension(config, {"full_attention_interval"}, 4);
}

int64_t attention_rows(const ModelShape& shape) {
  return ((shape.has_gates ? 3 : 2) * shape.heads + 2 * shape.key_heads) * shape.head_dim;
}

}  // namespace

double ModelShape::layer_parameters() const {
  const int64_t widths = std::max<int64_t>(experts, 1) * intermediate + shared_width;
  const int64_t rows = attention_rows(*this) + mlp_matrices * widths + experts + 2;
  return static_cast<double>(rows) * static_cast<double>(hidden);
}

double ModelShape::parameters() const {
  return static_cast<double>(layers) * layer_parameters() +
         static_cast<double>(linear_layers * hidden) *
             static_cast<double>(linear_rows - attention_rows(*this)) +
         static_cast<double>((tied ? 1 : 2) * vocabulary * hidden + hidden);
}

ModelShape read_shape(const Fields& file) {
  const Fields config = file.has("text_config") ? file.object("text_config") : file;
  const std::string type = config.text("model_type", "");
  ModelShape shape;
  shape.vocabulary = dimension(config, {"vocab_size", "padded_vocab_size"});
  shape.hidden = dimension(config, {"hidden_size", "n_embd", "n_embed", "d_model"});
  shape.intermediate = dimension(
      config, {"intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner"}, 4 * shape.hidden);
  if (type == "qwen") shape.intermediate = (shape.intermediate + 1) / 2;  // It counts gate and up.
  shape.layers = dimension(config, {"num_hidden_layers", "n_layer", "num_layers", "n_layers"});
  shape.heads = dimension(config, {"num_attention_heads", "n_head", "n_heads"});
  shape.key_heads =
      dimension(config, {"num_key_value_heads", "multi_query_group_num"}, shape.heads);
  shape.head_dim = dimension(config, {"head_dim", "kv_channels"},
                             std::max<int64_t>(shape.hidden / shape.heads, 1));
  const bool is_gated = config.has("rms_norm_eps") || config.text("hidden_act", "silu") == "silu";
  // GPT-2 and similar models have none of these keys.
  const bool is_classic = !config.has("intermediate_size") && !config.has("ffn_hidden_size") &&
                          !config.has("moe_intermediate_size");
  shape.tied = config.flag("tie_word_embeddings", type.starts_with("gemma") || is_classic);
  shape.mlp_matrices = is_gated && !is_classic ? 3 : 2;
  read_experts(shape, config);
  read_linear_attention(shape, config);
  return shape;
}

Json PublicModel::config() const {
  return {{"model_type", model_type},
          {"vocab_size", shape.vocabulary},
          {"hidden_size", shape.hidden},
          {"intermediate_size", shape.intermediate},
          {"num_hidden_layers", shape.layers},
          {"num_attention_heads", shape.heads},
          {"num_key_value_heads", shape.key_heads},
          {"head_dim", shape.head_dim},
          {"tie_word_embeddings", shape.tied},
          {"sliding_window", nullptr},
          {"dtype", "bfloat16"}};
}

std::span<const PublicModel> public_models() { return public_table; }

const PublicModel* public_model_like(std::string_view name) {
  static const auto keys = [] {
    std::array<std::string, public_table.size()> all;
    std::ranges::transform(public_table, all.begin(), [](const PublicModel& model) {
      return without_separators(model.name.substr(model.name.find('/') + 1));
    });
    return all;
  }();
  const std::string letters = without_separators(name);
  for (size_t index = 0; index < keys.size(); ++index) {
    if (contains(letters, keys[index])) return &public_table[index];
  }
  return nullptr;
}

}  // namespace longtune::logs
