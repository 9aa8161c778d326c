#include "format/model_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/families/family.h"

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

bool ModelConfig::has_rotary_scaling() const {
  return std::ranges::any_of(rotaries, &Rotary::scaled);
}

ModelConfig read_model_config(const Fields& config, ModelUse use) {
  const Family& family = family_of(config);
  ModelConfig model = family.read_config(config);
  model.family = &family;
  if (family.is_in_transformers()) {
    refuse_unsupported(model, config, use);
    read_own_code(model, config, use);
  }
  return model;
}

Json with_asked_scaling(const Fields& config, const Fields& asked) {
  const Family& family = family_of(config);
  if (family.with_scaling == nullptr)
    refuse("{} is not supported for the model_type {}.", asked.source(), family.model_type);
  return family.with_scaling(config, asked);
}

void set_stored_dtype(Json& config, DType dtype) {
  if (config.contains("torch_dtype")) config["torch_dtype"] = name_of(dtype);
  config["dtype"] = name_of(dtype);
}

void set_saved_class(Json& config, const ModelConfig& model) {
  const Json classes = config.value("architectures", Json{});
  const bool is_causal = classes.empty() || json_text(classes).ends_with("ForCausalLM\"]");
  if (is_causal || !model.family->is_in_transformers()) return;
  config["architectures"] = Json::array(
      {fmt::format("{}{}", model.family->class_prefix, model.pooling ? "Model" : "ForCausalLM")});
}

}  // namespace longtune
