#include "format/families/llama_like.h"

#include <cmath>

#include "core/error.h"
#include "core/layout.h"

namespace longtune::families {
namespace {

// Far above any real model, and low enough that no size overflows.
constexpr int64_t widest = 1 << 18;
constexpr int64_t most_layers = 1 << 9;
constexpr int64_t largest_vocabulary = 1 << 24;
constexpr int64_t widest_head = 512;

void refuse_other_layers(const Fields& config) {
  if (config.is_set("per_layer_config"))
    config.reject("per_layer_config", "longtune does not support layers of different shapes");
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish")
    config.reject("hidden_act", "only silu is supported");
}

AttentionSpec read_attention(const Fields& config, int64_t hidden, const Defaults& defaults) {
  const int64_t heads = config.integer("num_attention_heads", 1, widest / widest_head);
  // A null means one for each query head, whatever the default is.
  const char* const key = "num_key_value_heads";
  const int64_t key_heads = config.integer(
      key, 1, heads, config.contains(key) ? heads : defaults.key_heads.value_or(heads));
  if (heads % key_heads != 0) config.reject(key, fmt::format("must divide the {} heads", heads));
  const int64_t head_dim =
      config.integer("head_dim", 1, widest, defaults.head_dim.value_or(hidden / heads));
  if (head_dim < 2 || head_dim > widest_head || head_dim % 2 != 0) {
    refuse("{}: head_dim is {}, but only even sizes from 2 to {} are supported.", config.source(),
           head_dim, widest_head);
  }
  return {.heads = heads,
          .key_heads = key_heads,
          .head_dim = head_dim,
          .scale = 1 / std::sqrt(static_cast<double>(head_dim))};
}

int32_t read_padding_token(const Fields& config, int64_t vocabulary, const Defaults& defaults) {
  const char* const key = "pad_token_id";
  if (config.contains(key) ? !config.has(key) : !defaults.padding_token) return -1;
  // A negative id counts from the end.
  const int64_t id = config.integer(key, -vocabulary, vocabulary - 1, defaults.padding_token);
  if (id >= vocabulary) {
    refuse("{} has no {}, and this model_type's default of {} is outside the vocabulary.",
           config.source(), key, id);
  }
  return static_cast<int32_t>((id + vocabulary) % vocabulary);
}

DType read_stored_dtype(const Fields& config) {
  const std::string name = config.text("dtype", config.text("torch_dtype", "float32"));
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    if (name == name_of(dtype)) return dtype;
  }
  return DType::float32;
}

// For each layer, whether layer_types says that it slides. Empty without that key.
std::vector<bool> read_layer_types(const Fields& config, size_t layers) {
  if (!config.has("layer_types")) return {};
  const std::vector<std::string> types = config.texts("layer_types");
  if (types.size() != layers) config.reject("layer_types", "must have an entry for each layer");
  std::vector<bool> slides;
  for (const std::string& type : types) {
    if (type != "full_attention" && type != "sliding_attention") {
      refuse(
          "{}: layer_types asks for {}, but only full_attention and sliding_attention are "
          "supported.",
          config.source(), type);
    }
    slides.push_back(type == "sliding_attention");
  }
  return slides;
}

}  // namespace

ModelConfig read_llama_like(const Fields& config, const Defaults& defaults) {
  refuse_other_layers(config);
  ModelConfig model;
  // Other families, or other programs, compute something else with these.
  note_ignored(model, config,
               {"rope_interleaved", "use_mrope", "attn_logit_softcapping",
                "final_logit_softcapping", "num_local_experts", "num_experts",
                "dual_chunk_attention_config", "use_bidirectional_attention"});
  model.vocabulary = config.integer("vocab_size", 1, largest_vocabulary);
  model.hidden = config.integer("hidden_size", 1, widest);
  const MlpSpec mlp{.width = config.integer("intermediate_size", 1, widest)};
  const AttentionSpec attention = read_attention(config, model.hidden, defaults);
  const Normalization norm{config.positive("rms_norm_eps", 1e-6)};
  model.layers.assign(
      static_cast<size_t>(config.integer("num_hidden_layers", 1, most_layers)),
      {.mixer = attention,
       .around_mixer = {.before = NormSpec{"input_layernorm", norm}},
       .feed_forward = mlp,
       .around_feed_forward = {.before = NormSpec{"post_attention_layernorm", norm}}});
  model.final_norm = norm;
  model.trained_positions =
      config.integer("max_position_embeddings", 1, most_tokens, defaults.positions);
  model.rotaries = {read_rotary(config,
                                {.head_dim = attention.head_dim,
                                 .trained_positions = model.trained_positions,
                                 .theta = defaults.rope_theta},
                                model.ignored)};
  model.tied_embeddings = config.flag("tie_word_embeddings", defaults.tied_embeddings);
  model.padding_token = read_padding_token(config, model.vocabulary, defaults);
  model.stored_dtype = read_stored_dtype(config);
  return model;
}

void read_attention_bias(ModelConfig& model, const Fields& config) {
  const bool has_bias = config.flag("attention_bias", false);
  for (LayerSpec& layer : model.layers) {
    layer.attention().query_key_value_bias = has_bias;
    layer.attention().output_bias = has_bias;
  }
}

void read_mlp_bias(ModelConfig& model, const Fields& config) {
  for (LayerSpec& layer : model.layers) layer.mlp().bias = config.flag("mlp_bias", false);
}

void note_ignored(ModelConfig& model, const Fields& config,
                  std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (config.is_set(key)) model.ignored.emplace_back(key);
  }
}

Window read_window(const Fields& config, Window if_absent) {
  if (!config.contains("sliding_window")) return if_absent;
  if (!config.has("sliding_window")) return {};
  return config.integer("sliding_window", 1, most_tokens);
}

void place_window(ModelConfig& model, const Fields& config, Window window,
                  const std::function<bool(int64_t)>& slides) {
  const std::vector<bool> listed = read_layer_types(config, model.layers.size());
  for (int64_t index = 0; index < model.layer_count(); ++index) {
    if (!(listed.empty() ? slides(index) : listed[index])) continue;
    if (!listed.empty() && !window) {
      refuse(
          "{}: layer_types asks for sliding_attention, but sliding_window is null or "
          "use_sliding_window is false.",
          config.source());
    }
    model.layers[index].attention().window = window;
  }
}

void read_window_of_later_layers(ModelConfig& model, const Fields& config) {
  const Window window = config.flag("use_sliding_window", false) ? read_window(config) : Window{};
  place_window(model, config, window, [&](int64_t index) {
    return index >= config.integer("max_window_layers", 0, most_tokens, 28);
  });
}

void ignore_window(ModelConfig& model, const Fields& config) {
  note_ignored(model, config, {"sliding_window"});
  read_layer_types(config, model.layers.size());  // It refuses layers of any other kind.
}

}  // namespace longtune::families
