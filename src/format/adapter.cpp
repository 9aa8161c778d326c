#include "format/adapter.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace longtune {
namespace {

constexpr std::string_view peft_prefix = "base_model.model.";
constexpr std::string_view decoder_prefix = "model.";

// Fields that leave the arithmetic alone, or that are read below. PEFT adds a field with nearly
// every release, so any other that is set is taken to ask for something that we do not compute.
constexpr std::array<std::string_view, 19> understood_fields{"auto_mapping",
                                                             "base_model_name_or_path",
                                                             "bias",
                                                             "ensure_weight_tying",
                                                             "exclude_modules",
                                                             "inference_mode",
                                                             "init_lora_weights",
                                                             "lora_alpha",
                                                             "lora_dropout",
                                                             "megatron_core",
                                                             "peft_type",
                                                             "peft_version",
                                                             "qalora_group_size",
                                                             "r",
                                                             "revision",
                                                             "runtime_config",
                                                             "target_modules",
                                                             "task_type",
                                                             "use_rslora"};

void refuse_other_methods(const Fields& config) {
  if (config.text("peft_type", "LORA") != "LORA") {
    config.reject("peft_type", "only LORA is supported");
  }
  if (config.text("bias", "none") != "none") config.reject("bias", "only \"none\" is supported");
  for (const std::string& key : config.keys()) {
    const bool understood = std::count(understood_fields.begin(), understood_fields.end(), key) > 0;
    if (!understood && config.is_set(key))
      config.reject(key, "only plain LoRA is supported, which has no such setting");
  }
  // PiSSA, LoftQ and their like also change the model's own weights.
  const std::string start = "init_lora_weights";
  if (config.has(start) && config.at(start).is_string() && config.text(start) != "gaussian") {
    config.reject(start, "only adapters for the unchanged model are supported");
  }
}

// The tensors say what is adapted more plainly than target_modules, which may be a pattern.
void read_targets(Lora& lora, const StoredTensors& tensors) {
  const Path& path = tensors.source();
  for (const auto& item : tensors.all()) {
    const auto adapts = [&](std::string_view name) {
      return item.first.find(fmt::format(".{}.lora_", name)) != std::string::npos;
    };
    const auto* found = std::find_if(projection_names.begin(), projection_names.end(), adapts);
    if (found == projection_names.end()) {
      refuse("{} holds {}, but LoRA is supported only on {}.", path.string(), item.first,
             fmt::join(projection_names, ", "));
    }
    lora.targets.emplace(*found);
    lora.on_bare_model = !item.first.starts_with(name_in_adapter(decoder_prefix, false));
  }
  if (lora.targets.empty()) refuse("{} holds no tensors.", path.string());
}

// PEFT would leave a module that is not listed without its adapter.
void check_listed(const Fields& config, const Lora& lora) {
  if (!config.has("target_modules") || !config.at("target_modules").is_array()) return;
  const auto listed = config.texts("target_modules");
  for (const std::string& target : lora.targets) {
    const auto names_it = [&](const std::string& name) { return name.ends_with(target); };
    if (std::any_of(listed.begin(), listed.end(), names_it)) continue;
    config.reject("target_modules", fmt::format("the adapter has weights for {} too", target));
  }
}

}  // namespace

std::string lora_name(std::string_view weight, char matrix) {
  return fmt::format("{}.lora_{}.weight", weight.substr(0, weight.rfind('.')), matrix);
}

std::string name_in_adapter(std::string_view name, bool on_bare_model) {
  if (on_bare_model && name.starts_with(decoder_prefix)) name.remove_prefix(decoder_prefix.size());
  return fmt::format("{}{}", peft_prefix, name);
}

double Lora::scale() const {
  const auto size = static_cast<double>(rank);
  return alpha / (rank_stabilized ? std::sqrt(size) : size);
}

AdapterConfig read_adapter_config(const Path& folder, const StoredTensors& tensors) {
  const Json json = read_json(folder / adapter_config_file);
  const Fields config{json, (folder / adapter_config_file).string()};
  refuse_other_methods(config);
  AdapterConfig adapter{{config.integer("r", 1, 1 << 16),
                         config.positive("lora_alpha"),
                         config.number("lora_dropout", 0),
                         config.flag("use_rslora", false),
                         {}},
                        config.text("base_model_name_or_path", ""),
                        config.text("revision", "")};
  read_targets(adapter.lora, tensors);
  check_listed(config, adapter.lora);
  if (adapter.lora.dropout < 0 || adapter.lora.dropout >= 1) {
    config.reject("lora_dropout", "must be at least 0 and below 1");
  }
  return adapter;
}

void write_adapter_config(const Path& folder, const AdapterConfig& adapter) {
  const Lora& lora = adapter.lora;
  const bool whole_alpha = lora.alpha == std::floor(lora.alpha);
  write_json(folder / adapter_config_file,
             {{"peft_type", "LORA"},
              {"task_type", lora.on_bare_model ? Json{} : Json("CAUSAL_LM")},
              {"base_model_name_or_path", adapter.base_model},
              {"revision", adapter.base_revision.empty() ? Json{} : Json(adapter.base_revision)},
              {"r", lora.rank},
              {"lora_alpha", whole_alpha ? Json(std::llround(lora.alpha)) : Json(lora.alpha)},
              {"lora_dropout", lora.dropout},
              {"use_rslora", lora.rank_stabilized},
              {"target_modules", lora.targets},
              {"bias", "none"},
              {"inference_mode", true}});
}

}  // namespace longtune
