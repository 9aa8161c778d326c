#include "format/model_config.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/layout.h"
#include "format/first_qwen.h"

namespace longtune {
namespace {

// Far above any real model, and low enough that no size overflows.
constexpr int64_t widest = 1 << 18;
constexpr int64_t most_layers = 1 << 9;
constexpr int64_t most_words = 1 << 24;
constexpr int64_t widest_head = 256;  // flash attention's limit

enum class Windows { none, every_layer, later_layers_if_switched_on };
enum class Biases { none, query_key_value, attention_if_asked, all_if_asked };

// How a family differs from Llama, and what Transformers assumes where its config is silent.
struct Family {
  std::string_view model_type;
  std::string_view class_prefix;
  Biases biases;
  Windows windows;
  bool head_norms;
  int64_t default_positions;
  std::optional<int64_t> default_key_heads;
  std::optional<int64_t> default_head_dim;
};

constexpr std::array<Family, 4> families{{
    {"llama", "Llama", Biases::all_if_asked, Windows::none, false, 2048, {}, {}},
    {"mistral", "Mistral", Biases::none, Windows::every_layer, false, 131072, 8, {}},
    {"qwen2",
     "Qwen2",
     Biases::query_key_value,
     Windows::later_layers_if_switched_on,
     false,
     32768,
     32,
     {}},
    {"qwen3", "Qwen3", Biases::attention_if_asked, Windows::later_layers_if_switched_on, true,
     32768, 32, 128},
}};

// Other families, or other programs, compute something else with these. Transformers does not.
constexpr std::array fields_without_effect{"rope_interleaved",
                                           "use_mrope",
                                           "attn_logit_softcapping",
                                           "final_logit_softcapping",
                                           "num_local_experts",
                                           "num_experts",
                                           "dual_chunk_attention_config",
                                           "use_bidirectional_attention"};

const Family& family_of(const Fields& config) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> names{first_qwen_type};
  for (const Family& family : families) {
    if (family.model_type == type) return family;
    names.push_back(family.model_type);
  }
  config.reject("model_type", fmt::format("the families supported are {}", fmt::join(names, ", ")));
}

void refuse_unsupported(const Fields& config, ModelUse use) {
  if (config.is_set("per_layer_config"))
    config.reject("per_layer_config", "longtune does not support layers of different shapes");
  if (use.trains && config.is_set("attention_dropout")) {
    config.reject(
        "attention_dropout",
        "longtune does not support dropout inside attention. Set it to 0 to train without");
  }
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.reject("hidden_act", "only silu is supported");
  }
  if (use.needs_causal && !config.flag("is_causal", true))
    config.reject("is_causal", "only encode, embed and merge take a model that is not causal");
}

// Without trust_remote_code, Transformers uses its own class for the model_type.
void read_own_code(ModelConfig& model, const Fields& config, ModelUse use) {
  if (!config.has("auto_map")) return;
  const Fields classes = config.object("auto_map");
  if (use.trusts_code && classes.has("AutoModelForCausalLM")) {
    config.reject("auto_map",
                  "longtune never runs a model's own code. Leave out --trust_remote_code to use "
                  "it as a plain model of its model_type");
  }
  if (classes.has("AutoModelForCausalLM") || classes.has("AutoModel"))
    model.ignored.emplace_back("auto_map (the model's own code)");
}

void read_heads(ModelConfig& model, const Fields& config, const Family& family) {
  model.heads = config.integer("num_attention_heads", 1, widest / widest_head);
  const bool defaulted = !config.contains("num_key_value_heads") && family.default_key_heads;
  model.key_heads = config.integer("num_key_value_heads", 1, model.heads,
                                   defaulted ? *family.default_key_heads : model.heads);
  if (model.heads % model.key_heads != 0) {
    config.reject("num_key_value_heads", fmt::format("must divide the {} heads", model.heads));
  }
  model.head_dim = config.integer("head_dim", 1, widest,
                                  family.default_head_dim.value_or(model.hidden / model.heads));
  if (model.head_dim < 2 || model.head_dim > widest_head || model.head_dim % 2 != 0) {
    refuse("{}: head_dim is {}, but only even sizes from 2 to {} are supported.", config.source(),
           model.head_dim, widest_head);
  }
  model.head_norms = family.head_norms;
}

void read_biases(ModelConfig& model, const Fields& config, const Family& family) {
  const auto asked = [&](const char* key, bool possible) {
    const bool value = config.flag(key, false);
    if (value && !possible) model.ignored.emplace_back(key);
    return value && possible;
  };
  const bool always = family.biases == Biases::query_key_value;
  model.bias.output = asked("attention_bias", family.biases != Biases::none) && !always;
  model.bias.query_key_value = model.bias.output || always;
  model.bias.mlp = asked("mlp_bias", family.biases == Biases::all_if_asked);
}

Window read_window(const Fields& config, const Family& family) {
  constexpr int64_t default_window = 4096;
  const bool is_null = config.contains("sliding_window") && !config.has("sliding_window");
  if (family.windows == Windows::none) return {};
  const bool is_on =
      family.windows == Windows::every_layer || config.flag("use_sliding_window", false);
  if (is_null || !is_on) return {};
  return config.integer("sliding_window", 1, most_tokens, default_window);
}

std::vector<Window> read_windows(const Fields& config, const Family& family) {
  const auto layers = static_cast<size_t>(config.integer("num_hidden_layers", 1, most_layers));
  const Window window = read_window(config, family);
  std::vector<Window> windows(layers, window);
  if (config.has("layer_types")) {
    const auto types = config.texts("layer_types");
    if (types.size() != layers) config.reject("layer_types", "must have an entry for each layer");
    for (size_t layer = 0; layer < layers; ++layer) {
      if (types[layer] == "full_attention") {
        windows[layer].reset();
      } else if (types[layer] != "sliding_attention" ||
                 (!window && family.windows != Windows::none)) {
        refuse(
            "{}: layer_types asks for {}, but only full_attention is supported, and "
            "sliding_attention where the model has a window.",
            config.source(), types[layer]);
      }
    }
  } else if (family.windows == Windows::later_layers_if_switched_on) {
    const auto full = static_cast<size_t>(config.integer("max_window_layers", 0, most_tokens, 28));
    std::fill_n(windows.begin(), std::min(full, layers), std::nullopt);
  }
  return windows;
}

DType read_stored_dtype(const Fields& config) {
  const std::string name = config.text("dtype", config.text("torch_dtype", "float32"));
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    if (name == name_of(dtype)) return dtype;
  }
  return DType::float32;
}

}  // namespace

ModelConfig read_model_config(const Fields& config, ModelUse use) {
  if (config.is_set("quantization_config")) {
    refuse(
        "{} has a quantization_config, and quantized weights cannot be trained here. Name the "
        "model that it was made from.",
        config.source());
  }
  if (config.text("model_type") == first_qwen_type) {
    ModelConfig model = read_model_config({as_qwen2_config(config), config.source()});
    model.is_first_qwen = true;
    return model;
  }
  const Family& family = family_of(config);
  refuse_unsupported(config, use);
  ModelConfig model;
  model.class_prefix = family.class_prefix;
  for (const char* key : fields_without_effect) {
    if (config.is_set(key)) model.ignored.emplace_back(key);
  }
  if (family.windows == Windows::none && config.is_set("sliding_window"))
    model.ignored.emplace_back("sliding_window");
  read_own_code(model, config, use);
  model.vocabulary = config.integer("vocab_size", 1, most_words);
  model.hidden = config.integer("hidden_size", 1, widest);
  model.intermediate = config.integer("intermediate_size", 1, widest);
  read_heads(model, config, family);
  read_biases(model, config, family);
  model.windows = read_windows(config, family);
  model.norm_epsilon = config.positive("rms_norm_eps", 1e-6);
  model.trained_positions =
      config.integer("max_position_embeddings", 1, most_tokens, family.default_positions);
  model.rotary = read_rotary(config, model.head_dim, model.trained_positions, model.ignored);
  model.tied_embeddings = config.flag("tie_word_embeddings", false);
  if (config.has("pad_token_id")) {  // A negative one counts from the end.
    const int64_t id = config.integer("pad_token_id", -model.vocabulary, model.vocabulary - 1);
    model.padding_token = static_cast<int32_t>((id + model.vocabulary) % model.vocabulary);
  }
  model.stored_dtype = read_stored_dtype(config);
  return model;
}

StoredTensors create_model_file(const Path& path, const ModelConfig& model,
                                const std::vector<StoredTensor>& tensors) {
  return StoredTensors::create(path,
                               model.is_first_qwen ? as_first_qwen_tensors(tensors) : tensors);
}

void set_stored_dtype(Json& config, DType dtype) {
  if (config.contains("torch_dtype")) config["torch_dtype"] = name_of(dtype);
  config["dtype"] = name_of(dtype);
}

void set_saved_class(Json& config, const ModelConfig& model) {
  const Json classes = config.value("architectures", Json{});
  if (model.is_first_qwen || classes.empty() || json_text(classes).ends_with("ForCausalLM\"]"))
    return;
  config["architectures"] = Json::array(
      {fmt::format("{}{}", model.class_prefix, model.pooling ? "Model" : "ForCausalLM")});
}

}  // namespace longtune
