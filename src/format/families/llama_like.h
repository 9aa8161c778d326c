#pragma once

#include <functional>

#include "format/families/family.h"

// The parts of a config.json that most families spell as Llama does. A family starts from
// `read_llama_like`, and then changes the layers where it differs.
namespace longtune::families {

// A size that has no value here must be in the config.
struct Sizes {
  std::optional<int64_t> vocabulary = {};
  std::optional<int64_t> hidden = {};
  std::optional<int64_t> mlp_width = {};
  std::optional<int64_t> layers = {};
  std::optional<int64_t> heads = {};
};

// What a family's config class in Transformers assumes where config.json has no such key.
struct Defaults {
  int64_t positions = 2048;
  std::optional<int64_t> key_heads = {};  // otherwise one for each query head
  std::optional<int64_t> head_dim = {};   // otherwise hidden_size / num_attention_heads
  double rope_theta = usual_rope_theta;
  bool tied_embeddings = false;
  std::optional<int64_t> padding_token = {};
  double norm_epsilon = 1e-6;
  Sizes sizes = {};
  // Keys that other families ignore or refuse, and that this one reads itself.
  std::vector<std::string_view> own_keys = {};
};

// Far above any real model, and low enough that no size overflows.
inline constexpr int64_t widest = 1 << 18;
inline constexpr int64_t largest_vocabulary = 1 << 24;
inline constexpr int64_t most_heads = 1 << 10;

// A model of equal layers, each with full attention and an MLP, a norm before both, and no biases.
ModelConfig read_llama_like(const Fields& config, const Defaults& defaults = {});
// The same, for a family that goes on to read its own rotary embeddings.
ModelConfig read_without_rotary(const Fields& config, const Defaults& defaults);
// Gives the layers with a window one rotary embedding, and the others another. `sliding` and `full`
// need no head_dim or positions, which are the model's.
void read_rotaries_by_layer_type(ModelConfig& model, const Fields& config, RotaryDefaults sliding,
                                 RotaryDefaults full);

// These refuse what attention cannot compute.
int64_t read_head_dim(const Fields& config, const char* key, int64_t otherwise);
int64_t read_key_heads(const Fields& config, const char* key, int64_t heads, int64_t otherwise);

// These follow the keys attention_bias and mlp_bias.
void read_attention_bias(ModelConfig& model, const Fields& config, bool if_absent = false);
void read_mlp_bias(ModelConfig& model, const Fields& config);
// Notes those of the keys that are set, although Transformers does not read them for this family.
void note_ignored(ModelConfig& model, const Fields& config,
                  std::initializer_list<const char*> keys);

// For each layer, whether layer_types says that it is of `other_type`, and not full attention. It
// refuses any third type, and is empty without that key.
std::vector<bool> read_layer_types(const Fields& config, size_t layers,
                                   const char* other_type = sliding_layer_type);

// The key sliding_window. If it is null, there is no window.
Window read_window(const Fields& config, Window if_absent = 4096);
// Gives the window to the layers that layer_types lists as sliding_attention. Without that key, it
// goes to those for which `slides(index)` is true.
void place_window(ModelConfig& model, const Fields& config, Window window,
                  const std::function<bool(int64_t)>& slides);
// Qwen's rule: with use_sliding_window, the layers from max_window_layers on have the window.
void read_window_of_later_layers(ModelConfig& model, const Fields& config);
// Every `period`th layer attends to everything, unless layer_types says otherwise.
void place_window_between_full_layers(ModelConfig& model, const Fields& config, Window window,
                                      int64_t period);
// For a family that does not read layer_types.
void place_window_everywhere(ModelConfig& model, const Fields& config, Window window);
// For a family that attends to everything, whatever its config says.
void ignore_window(ModelConfig& model, const Fields& config);

}  // namespace longtune::families
