#pragma once

#include <span>

#include "format/model_config.h"
#include "format/safetensors.h"

// A multimodal checkpoint is trained as the text model inside it. Its other tensors are carried:
// never loaded, and saved again as they came.
namespace longtune {

// A model_type whose config has a text model's under text_config.
struct Multimodal {
  std::string_view model_type;
  std::string_view class_prefix;             // of its classes in Transformers
  std::vector<std::string_view> text_types;  // the first is the default
  bool applies_logit_cap = false;
  bool ties_by_default = true;
};

inline constexpr const char* text_config_key = "text_config";

std::span<const Multimodal> multimodal_types();
// Null for a text model.
const Multimodal* multimodal_of(const Fields& config);

// The part of a config.json that describes the text model. For a text model that is all of it.
Fields text_part_of(const Fields& config);
Json& text_part_of(Json& config);

// These follow Transformers' multimodal class where it differs from the text model's. The first
// gives the config that the text model is read from, and the second then corrects what was read.
Json config_of_text_model(const Fields& config);
void apply_outer_config(ModelConfig& model, const Fields& config);

// The ways in which multimodal classes name the text model. The first is today's.
std::span<const Naming> multimodal_namings();
// Whether the model's files, or its adapters, may use one of those.
bool may_have_multimodal_names(const ModelConfig& model);
// The engine's name, from any of those. No value for what lies outside the text model.
std::optional<std::string> name_in_text_model(std::string_view tensor);
// How PEFT names the model's modules, from `name_in_peft`'s names.
Naming peft_naming(const ModelConfig& model, bool on_bare_model);
// The same for the tensors in an adapter's file.
Naming adapter_file_naming(const ModelConfig& model, bool on_bare_model);

// Whether the model carries the tensor that its files have under this name.
bool carries(const ModelConfig& model, std::string_view tensor);
// The same, for opening the files. It refers to `model`.
CarriedNames carried_by(const ModelConfig& model);
// A model's files, under the engine's names. The first leaves the experts as the files have them.
StoredTensors renamed_for_engine(const ModelConfig& model, const StoredTensors& files);
StoredTensors in_engine_names(const ModelConfig& model, const StoredTensors& files);
// Whether the files of a multimodal model hold a head, under any name.
bool holds_a_head(const StoredTensors& files);

// By its name, for what a multimodal model's processor saves beside its tokenizer.
inline bool is_processor_file(const Path& path) {
  return path.filename().string().ends_with("processor_config.json");
}

}  // namespace longtune
