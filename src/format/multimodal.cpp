#include "format/multimodal.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/adapter.h"
#include "format/families/family.h"
#include "format/families/hybrids/unsupported.h"
#include "format/views/expert_files.h"

namespace longtune {
namespace {

Naming naming_with(const char* decoder, const char* head) {
  return {{{fmt::format("{}.", head_name), head}, {std::string{decoder_prefix}, decoder}}};
}

// A layer that borrows keys and values may still have weights of its own for them in the files.
bool is_unused_by_a_borrower(const ModelConfig& model, std::string_view tensor) {
  tensor = name_in_peft(tensor, true);
  for (int64_t index = 0; index < model.layer_count(); ++index) {
    const auto* attention = std::get_if<AttentionSpec>(&model.layers[index].mixer);
    if (attention == nullptr || attention->sharing != KeySharing::borrows) continue;
    for (const char* module : {"k_proj", "v_proj", "k_norm"}) {
      if (tensor.starts_with(fmt::format("layers.{}.self_attn.{}.", index, module))) return true;
    }
  }
  return false;
}

}  // namespace

std::span<const Multimodal> multimodal_types() {
  static const std::array<Multimodal, 6> types{{
      {"gemma3", "Gemma3", {"gemma3_text"}},
      {"gemma4", "Gemma4", {"gemma4_text"}, true},
      {"gemma4_unified", "Gemma4Unified", {"gemma4_unified_text"}, true},
      {"mistral3", "Mistral3", {"mistral", "ministral", "ministral3"}},
      {.model_type = "qwen3_5",
       .class_prefix = "Qwen3_5",
       .text_types = {"qwen3_5_text"},
       .ties_by_default = false},
      {.model_type = "qwen3_5_moe",
       .class_prefix = "Qwen3_5Moe",
       .text_types = {"qwen3_5_moe_text"},
       .ties_by_default = false},
  }};
  return types;
}

const Multimodal* multimodal_of(const Fields& config) {
  const std::span<const Multimodal> types = multimodal_types();
  const auto found =
      std::ranges::find(types, config.text("model_type", ""), &Multimodal::model_type);
  return found == types.end() ? nullptr : &*found;
}

Fields text_part_of(const Fields& config) {
  return multimodal_of(config) == nullptr ? config : config.object(text_config_key);
}

Json& text_part_of(Json& config) {
  return multimodal_of({config, std::string{config_file}}) == nullptr ? config
                                                                      : config[text_config_key];
}

Json config_of_text_model(const Fields& config) {
  if (multimodal_of(config) == nullptr) return config.json();
  const Multimodal& kind = *multimodal_of(config);
  const Fields text = config.object(text_config_key);
  const std::string type = text.text("model_type", std::string{kind.text_types.front()});
  if (std::ranges::count(kind.text_types, type) == 0) {
    families::refuse_known_architecture(text);
    text.reject("model_type", fmt::format("inside {} longtune supports only {}", kind.model_type,
                                          fmt::join(kind.text_types, ", ")));
  }
  Json own = text.json();
  own["model_type"] = type;
  // Only at the top of a config.json does Transformers take this for a Ministral.
  if (type == "mistral") own.erase("layer_types");
  for (const char* key : {"torch_dtype", "dtype"}) {
    if (config.has(key)) own["dtype"] = config.text(key);
  }
  return own;
}

void apply_outer_config(ModelConfig& model, const Fields& config) {
  const Fields text = config.object(text_config_key);
  if (model.family->model_type == "mistral" && text.is_set("layer_types"))
    model.ignored.emplace_back("layer_types");
  if (model.logit_cap != 0 && !model.multimodal->applies_logit_cap) {
    model.ignored.emplace_back("final_logit_softcapping");
    model.logit_cap = 0;
  }
  if (config.contains(tying_key) || !model.multimodal->ties_by_default) {
    model.tied_embeddings = config.flag(tying_key, false);
    return;
  }
  // Without the key, Transformers ties the ends unless the files have a head of their own, as those
  // of Mistral Small 3 do.
  model.ties_unless_stored = !model.tied_embeddings;
}

std::span<const Naming> multimodal_namings() {
  static const std::array namings{
      naming_with("model.language_model.", "lm_head."),
      naming_with("language_model.model.", "language_model.lm_head."),
      naming_with("language_model.", "lm_head."),  // of the class without a head
  };
  return namings;
}

bool may_have_multimodal_names(const ModelConfig& model) {
  return model.multimodal != nullptr || model.family->may_keep_multimodal_names;
}

std::optional<std::string> name_in_text_model(std::string_view tensor) {
  for (const Naming& naming : multimodal_namings()) {
    if (std::optional<std::string> name = naming.in_engine(tensor)) return name;
  }
  return {};
}

Naming peft_naming(const ModelConfig& model, bool on_bare_model) {
  if (model.multimodal == nullptr) return {};
  if (on_bare_model) return Naming{{{"", "language_model."}}};
  return multimodal_namings().front();
}

Naming adapter_file_naming(const ModelConfig& model, bool on_bare_model) {
  return peft_naming(model, on_bare_model).after(std::string{peft_prefix});
}

bool carries(const ModelConfig& model, std::string_view tensor) {
  if (model.multimodal == nullptr)
    return model.family->carries(tensor) || is_unused_by_a_borrower(model, tensor);
  const std::optional<std::string> name = name_in_text_model(tensor);
  return !name || is_unused_by_a_borrower(model, *name);
}

CarriedNames carried_by(const ModelConfig& model) {
  return [&model](std::string_view tensor) { return carries(model, tensor); };
}

StoredTensors renamed_for_engine(const ModelConfig& model, const StoredTensors& files) {
  if (!may_have_multimodal_names(model)) return model.family->view(files);
  const std::string first_layer = fmt::format("{}layers.0.", decoder_prefix);
  for (const Naming& naming : multimodal_namings()) {
    const std::string start = naming.outside(first_layer);
    const auto next = files.all().lower_bound(start);
    if (next != files.all().end() && next->first.starts_with(start)) return files.named_as(naming);
  }
  if (model.multimodal == nullptr) return files;
  refuse(
      "{}: its config is that of a multimodal {}, but no tensor's name begins with {}. If these "
      "are the weights of the text model alone, make its text_config the whole config.",
      files.source().string(), model.multimodal->model_type,
      multimodal_namings().front().outside(first_layer));
}

StoredTensors in_engine_names(const ModelConfig& model, const StoredTensors& files) {
  return with_whole_experts(model, renamed_for_engine(model, files));
}

bool holds_a_head(const StoredTensors& files) {
  return std::ranges::any_of(files.all(), [](const auto& item) {
    return name_in_text_model(item.first).value_or("").starts_with(head_name);
  });
}

}  // namespace longtune
