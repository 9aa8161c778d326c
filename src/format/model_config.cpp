#include "format/model_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/families/family.h"
#include "format/multimodal.h"

namespace longtune {
namespace {

void refuse_unsupported(const ModelConfig& model, const Fields& config, ModelUse use) {
  if (use.trains && config.is_set("attention_dropout")) {
    config.reject(
        "attention_dropout",
        "longtune does not support dropout inside attention. Set it to 0 to train without");
  }
  const std::string dropout{model.family->dropout_key};
  if (use.trains && !dropout.empty() && config.is_set(dropout))
    config.reject(dropout, "longtune does not support that dropout. Set it to 0 to train without");
  const std::string noise{model.family->noise_key};
  if (use.trains && !noise.empty() && config.is_set(noise))
    config.reject(noise, "longtune does not add that noise. Set it to 0 to train without");
  const std::string non_causal{config.flag("is_causal", true) ? model.non_causal_key : "is_causal"};
  if (use.needs_causal && !non_causal.empty())
    config.reject(non_causal, "only encode, embed and merge take a model that is not causal");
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

}  // namespace

const ExpertsSpec* ModelConfig::experts() const {
  const auto first = std::ranges::find_if(layers, &LayerSpec::experts);
  return first == layers.end() ? nullptr : first->experts();
}

int64_t ModelConfig::recurrent_layers() const {
  return std::ranges::count_if(layers, [](const LayerSpec& layer) {
    return std::holds_alternative<DeltaNetSpec>(layer.mixer);
  });
}

bool ModelConfig::has_rotary_scaling() const {
  return std::ranges::any_of(rotaries, &Rotary::scaled);
}

ModelConfig read_model_config(const Fields& config, ModelUse use) {
  const Json own = config_of_text_model(config);
  const Fields text{own, text_part_of(config).source()};
  const Family& family = family_of(text);
  ModelConfig model = family.read_config(text);
  model.family = &family;
  model.multimodal = multimodal_of(config);
  if (model.multimodal != nullptr) apply_outer_config(model, config);
  if (family.is_in_transformers()) {
    refuse_unsupported(model, text, use);
    read_own_code(model, config, use);
  }
  return model;
}

Json with_asked_scaling(const Fields& config, const Fields& asked) {
  const Fields text = text_part_of(config);
  const Family& family = family_of({config_of_text_model(config), text.source()});
  if (family.with_scaling == nullptr)
    refuse("{} is not supported for the model_type {}.", asked.source(), config.text("model_type"));
  Json changed = config.json();
  text_part_of(changed) = family.with_scaling(text, asked);
  return changed;
}

void set_stored_dtype(Json& config, DType dtype) {
  config["dtype"] = name_of(dtype);
  for (Json* part : {&config, &text_part_of(config)}) {
    for (const char* key : {"torch_dtype", "dtype"}) {
      if (part->contains(key)) (*part)[key] = name_of(dtype);
    }
  }
}

void set_saved_class(Json& config, const ModelConfig& model) {
  const bool is_inside = model.multimodal != nullptr;
  const std::string with_head = is_inside ? "ForConditionalGeneration" : "ForCausalLM";
  const Json classes = config.value("architectures", Json{});
  const bool has_head = classes.empty() || json_text(classes).ends_with(with_head + "\"]");
  if (has_head || !model.family->is_in_transformers()) return;
  const std::string bare =
      !is_inside && model.family->model_type.ends_with("_text") ? "TextModel" : "Model";
  config["architectures"] = Json::array(
      {fmt::format("{}{}", is_inside ? model.multimodal->class_prefix : model.family->class_prefix,
                   model.pooling ? bare : with_head)});
}

}  // namespace longtune
