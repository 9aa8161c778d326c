#include "format/families/llama_like.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/layout.h"

namespace longtune::families {
namespace {

constexpr int64_t most_layers = 1 << 9;
constexpr int64_t widest_head = 512;

void review_keys_of_other_families(ModelConfig& model, const Fields& config,
                                   const Defaults& defaults) {
  const auto is_foreign = [&](const char* key) {
    return std::ranges::count(defaults.own_keys, key) == 0;
  };
  if (is_foreign("per_layer_config") && config.is_set("per_layer_config"))
    config.reject("per_layer_config", "longtune does not support layers of different shapes");
  const std::string activation = config.text("hidden_act", "silu");
  if (is_foreign("hidden_act") && activation != "silu" && activation != "swish")
    config.reject("hidden_act", "only silu is supported");
  // Other families, or other programs, compute something else with these.
  for (const char* key : {"rope_interleaved", "use_mrope", "attn_logit_softcapping",
                          "final_logit_softcapping", "num_local_experts", "num_experts",
                          "dual_chunk_attention_config", "use_bidirectional_attention"}) {
    if (is_foreign(key)) note_ignored(model, config, {key});
  }
}

AttentionSpec read_attention(const Fields& config, int64_t hidden, const Defaults& defaults) {
  const int64_t heads = config.integer("num_attention_heads", 1, most_heads, defaults.sizes.heads);
  // A null means one for each query head, whatever the default is.
  const char* const key = "num_key_value_heads";
  const int64_t key_heads = read_key_heads(
      config, key, heads, config.contains(key) ? heads : defaults.key_heads.value_or(heads));
  const int64_t head_dim =
      read_head_dim(config, "head_dim", defaults.head_dim.value_or(hidden / heads));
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

}  // namespace

int64_t read_head_dim(const Fields& config, const char* key, int64_t otherwise) {
  const int64_t head_dim = config.integer(key, 1, widest, otherwise);
  if (head_dim < 2 || head_dim > widest_head || head_dim % 2 != 0) {
    refuse("{}: {} is {}, but only even sizes from 2 to {} are supported.", config.source(), key,
           head_dim, widest_head);
  }
  return head_dim;
}

int64_t read_key_heads(const Fields& config, const char* key, int64_t heads, int64_t otherwise) {
  const int64_t key_heads = config.integer(key, 1, heads, otherwise);
  if (heads % key_heads != 0) config.reject(key, fmt::format("must divide the {} heads", heads));
  return key_heads;
}

ModelConfig read_without_rotary(const Fields& config, const Defaults& defaults) {
  ModelConfig model;
  review_keys_of_other_families(model, config, defaults);
  const Sizes& sizes = defaults.sizes;
  model.vocabulary = config.integer("vocab_size", 1, largest_vocabulary, sizes.vocabulary);
  model.hidden = config.integer("hidden_size", 1, widest, sizes.hidden);
  const MlpSpec mlp{.width = config.integer("intermediate_size", 1, widest, sizes.mlp_width)};
  const AttentionSpec attention = read_attention(config, model.hidden, defaults);
  const Normalization norm{config.positive("rms_norm_eps", defaults.norm_epsilon)};
  model.layers.assign(
      static_cast<size_t>(config.integer("num_hidden_layers", 1, most_layers, sizes.layers)),
      {.mixer = attention,
       .around_mixer = {.before = NormSpec{"input_layernorm", norm}},
       .feed_forward = mlp,
       .around_feed_forward = {.before = NormSpec{"post_attention_layernorm", norm}}});
  model.final_norm = norm;
  model.trained_positions =
      config.integer("max_position_embeddings", 1, most_tokens, defaults.positions);
  model.tied_embeddings = config.flag(tying_key, defaults.tied_embeddings);
  model.padding_token = read_padding_token(config, model.vocabulary, defaults);
  model.stored_dtype = read_stored_dtype(config);
  return model;
}

ModelConfig read_llama_like(const Fields& config, const Defaults& defaults) {
  ModelConfig model = read_without_rotary(config, defaults);
  model.rotaries = {read_rotary(config,
                                {.head_dim = model.layers[0].attention().head_dim,
                                 .trained_positions = model.trained_positions,
                                 .theta = defaults.rope_theta},
                                model.ignored)};
  return model;
}

void read_rotaries_by_layer_type(ModelConfig& model, const Fields& config, RotaryDefaults sliding,
                                 RotaryDefaults full) {
  if (config.has("rope_parameters")) {
    for (const std::string& key : config.object("rope_parameters").keys()) {
      if (key != full_layer_type && key != sliding_layer_type)
        model.ignored.push_back(fmt::format("{} in rope_parameters", shown(key)));
    }
  }
  for (const bool slides : {true, false}) {
    RotaryDefaults& defaults = slides ? sliding : full;
    defaults.trained_positions = model.trained_positions;
    for (LayerSpec& layer : model.layers) {
      if (layer.attention().window.has_value() != slides) continue;
      layer.attention().rotary = model.rotaries.size();
      defaults.head_dim = layer.attention().head_dim;
    }
    if (defaults.head_dim == 0) continue;  // No layer is of this type.
    model.rotaries.push_back(read_rotary_of_layer_type(
        config, slides ? sliding_layer_type : full_layer_type, defaults, model.ignored));
  }
}

void read_attention_bias(ModelConfig& model, const Fields& config, bool if_absent) {
  const bool has_bias = config.flag("attention_bias", if_absent);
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

std::vector<bool> read_layer_types(const Fields& config, size_t layers, const char* other_type) {
  if (!config.has("layer_types")) return {};
  const std::vector<std::string> types = config.texts("layer_types");
  if (types.size() != layers) config.reject("layer_types", "must have an entry for each layer");
  std::vector<bool> is_other;
  for (const std::string& type : types) {
    if (type != full_layer_type && type != other_type) {
      refuse("{}: layer_types asks for {}, but only {} and {} are supported.", config.source(),
             type, full_layer_type, other_type);
    }
    is_other.push_back(type == other_type);
  }
  return is_other;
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

void place_window_between_full_layers(ModelConfig& model, const Fields& config, Window window,
                                      int64_t period) {
  // Without a window, nothing would tell the two types of layer apart.
  if (!window && !config.has("layer_types") && period > 1)
    config.reject("sliding_window", "this model_type has layers that need a window");
  place_window(model, config, window, [&](int64_t index) { return (index + 1) % period != 0; });
}

void place_window_everywhere(ModelConfig& model, const Fields& config, Window window) {
  note_ignored(model, config, {"layer_types"});
  for (LayerSpec& layer : model.layers) layer.attention().window = window;
}

void ignore_window(ModelConfig& model, const Fields& config) {
  note_ignored(model, config, {"sliding_window"});
  read_layer_types(config, model.layers.size());  // It refuses layers of any other kind.
}

}  // namespace longtune::families
