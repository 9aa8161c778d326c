#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "format/json.h"
#include "format/layer_spec.h"
#include "format/rotary.h"

namespace longtune {

struct Family;
struct Multimodal;

inline constexpr std::string_view config_file = "config.json";
inline constexpr const char* tying_key = "tie_word_embeddings";

// How an encoder makes one vector of a text's tokens.
enum class Pooling { mean, weighted_mean, last_token };
inline constexpr std::array<std::string_view, 3> pooling_names{"mean", "weighted_mean",
                                                               "last_token"};

// All that a config.json says about the arithmetic, in the same form for every family.
struct ModelConfig {
  const Family* family = nullptr;
  const Multimodal* multimodal = nullptr;  // the kind of checkpoint that it lies inside, if any
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  std::vector<LayerSpec> layers;
  std::vector<Rotary> rotaries;  // the layers refer to these by index
  Normalization final_norm;
  double embedding_scale = 1;
  bool rounds_embedding_scale = false;  // to the type of the activations, as Gemma does
  std::optional<PerLayerEmbeddingSpec> per_layer_embedding;
  double balance_coefficient = 0;  // of the experts' balance loss: router_aux_loss_coef
  double logit_scale = 1;
  double logit_cap = 0;  // as attention's soft_cap
  bool tied_embeddings = false;
  bool ties_unless_stored = false;  // The config leaves it to whether the files have a head.
  int64_t trained_positions = 0;
  // Looking this token up sends no gradient to its embedding, as in Transformers. -1 for none.
  int32_t padding_token = -1;
  DType stored_dtype = DType::float32;  // as the config claims
  std::vector<std::string> ignored;  // fields that ask for something, to no effect in Transformers

  // The key that makes queries see later tokens too, if one does. The windows are those for that.
  std::string_view non_causal_key;

  // The command sets these two, and not the file.
  bool bidirectional = false;      // queries see later tokens too
  std::optional<Pooling> pooling;  // in place of the head

  int64_t layer_count() const { return std::ssize(layers); }
  int64_t recurrent_layers() const;  // those with linear attention
  bool has_rotary_scaling() const;
  // Those of the first layer that has any. All such layers have equally many, and choose as many.
  // Null for a dense model.
  const ExpertsSpec* experts() const;
};

// What a command does with a model.
struct ModelUse {
  bool trains = true;
  bool needs_causal = true;
  bool trusts_code = false;  // Transformers would then run the model's own
};

// Refuses, by name, whatever Transformers would compute in such a use and the engine does not.
ModelConfig read_model_config(const Fields& config, ModelUse use = {});

// The config, with --rope_scaling's `asked` in place of its own scaling.
Json with_asked_scaling(const Fields& config, const Fields& asked);

// Makes a config.json say that its weights are stored in `dtype`.
void set_stored_dtype(Json& config, DType dtype);
// Where a config.json names another class than a causal model, makes it name what is saved.
void set_saved_class(Json& config, const ModelConfig& model);

}  // namespace longtune
