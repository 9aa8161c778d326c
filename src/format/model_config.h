#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "format/json.h"
#include "format/rotary.h"
#include "format/safetensors.h"

namespace longtune {

inline constexpr std::string_view config_file = "config.json";

// The most tokens that a query sees on one side, itself included. Without a value, all.
using Window = std::optional<int64_t>;

// How an encoder makes one vector of a text's tokens.
enum class Pooling { mean, weighted_mean, last_token };
inline constexpr std::array<std::string_view, 3> pooling_names{"mean", "weighted_mean",
                                                               "last_token"};

// All that a config.json says about the arithmetic, the same for every family.
struct ModelConfig {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  std::vector<Window> windows;  // one for each layer
  double norm_epsilon = 0;
  Rotary rotary;
  int64_t trained_positions = 0;

  // These two are set by the job.
  bool bidirectional = false;      // queries see later tokens too
  std::optional<Pooling> pooling;  // in place of the head

  bool tied_embeddings = false;
  bool head_norms = false;  // on queries and keys
  struct {
    bool query_key_value = false;
    bool output = false;
    bool mlp = false;
  } bias;
  // Looking this token up sends no gradient to its embedding, as in Transformers. -1 for none.
  int32_t padding_token = -1;
  DType stored_dtype = DType::float32;  // as the config claims
  bool is_first_qwen = false;
  std::string_view class_prefix;     // of its family's classes in Transformers
  std::vector<std::string> ignored;  // fields that ask for something, to no effect in Transformers

  int64_t layers() const { return std::ssize(windows); }
  int64_t query_width() const { return heads * head_dim; }
  int64_t key_width() const { return key_heads * head_dim; }
};

// What a command does with a model.
struct ModelUse {
  bool trains = true;
  bool needs_causal = true;
  bool trusts_code = false;  // Transformers would then run the model's own
};

// Refuses, by name, whatever Transformers would compute in such a use and the engine does not.
ModelConfig read_model_config(const Fields& config, ModelUse use = {});

// Writes the header of a new file of such a model's weights, as StoredTensors::create does.
StoredTensors create_model_file(const Path& path, const ModelConfig& model,
                                const std::vector<StoredTensor>& tensors);

// Makes a config.json say that its weights are stored in `dtype`.
void set_stored_dtype(Json& config, DType dtype);
// Where a config.json names another class than a causal model, makes it name what is saved.
void set_saved_class(Json& config, const ModelConfig& model);

}  // namespace longtune
