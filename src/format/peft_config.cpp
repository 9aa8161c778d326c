#include "format/peft_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

// What a LoraConfig says about each of some modules, which are named as PEFT sees them.
struct PeftModule {
  std::string name;
  std::string left_out_by = {};  // the field that keeps LoRA off it, if one does
  std::string rank_key = {};     // its key in rank_pattern, if it has one
  std::string alpha_key = {};
};

// No value if it needs more than the syntax that Python shares with JavaScript.
std::optional<std::regex> compiled(const std::string& pattern) {
  constexpr size_t longest = 1 << 15;  // Compiling recurses.
  if (pattern.size() > longest) return {};
  for (const char* misread : {"\\A", "\\Z", "[]", "[^]"}) {
    if (pattern.find(misread) != std::string::npos) return {};
  }
  try {
    return std::regex{pattern};
  } catch (const std::regex_error&) {
    return {};
  }
}

bool is_among(const std::vector<std::string>& endings, const std::string& module) {
  return std::ranges::any_of(endings, [&](const std::string& ending) {
    return module == ending || module.ends_with("." + ending);
  });
}

class ModuleMatcher {
 public:
  ModuleMatcher(std::vector<PeftModule>& modules, const Fields& config)
      : modules_(modules), config_(config) {}

  const std::vector<std::string>& unreadable() const { return unreadable_; }

  // The field is a list of names' endings, or a pattern for whole names.
  void leave_out(const std::string& field, bool those_named) {
    if (!config_.is_set(field)) return;
    if (!config_.at(field).is_string()) {
      const auto endings = config_.texts(field);
      leave_out_if(field, [&](const auto& name) { return is_among(endings, name) == those_named; });
    } else if (config_.text(field).empty() || config_.text(field) == "all-linear") {
      return;
    } else if (const auto pattern = compiled(config_.text(field))) {
      leave_out_if(
          field, [&](const auto& name) { return std::regex_match(name, *pattern) == those_named; });
    } else {
      unreadable_.push_back(field);
    }
  }

  // PEFT spares a module that target_modules names in full.
  void leave_out_other_layers() {
    const std::string field = "layers_to_transform";
    if (!config_.has(field) || config_.at(field).empty()) return;
    const bool has_targets = config_.has("target_modules");
    if (has_targets && !config_.at("target_modules").is_array()) return;
    const Json layers =
        config_.at(field).is_array() ? config_.at(field) : Json::array({config_.at(field)});
    const Json targets = has_targets ? config_.at("target_modules") : Json::array();
    leave_out_if(field, [&](const std::string& name) {
      const size_t digit = name.find_first_of("0123456789");
      const Json layer = digit == std::string::npos ? Json{} : Json(std::stoi(name.substr(digit)));
      return std::count(layers.begin(), layers.end(), layer) == 0 &&
             std::count(targets.begin(), targets.end(), name) == 0;
    });
  }

  // A module takes the first key that matches the end of its name.
  void find_keys(const std::string& field, std::string PeftModule::*found) {
    if (!config_.is_set(field)) return;
    for (const std::string& key : config_.object(field).keys()) {
      const auto pattern = compiled(fmt::format(R"((?:.*\.)?(?:{}))", key));
      if (!pattern) {
        refuse("{}: longtune cannot read the pattern {} in {}. Give the modules' names instead.",
               config_.source(), shown(key), field);
      }
      for (PeftModule& module : modules_) {
        if ((module.*found).empty() && std::regex_match(module.name, *pattern)) module.*found = key;
      }
    }
  }

 private:
  template <typename Test>
  void leave_out_if(const std::string& field, Test test) {
    for (PeftModule& module : modules_) {
      if (module.left_out_by.empty() && test(module.name)) module.left_out_by = field;
    }
  }

  std::vector<PeftModule>& modules_;
  const Fields& config_;
  std::vector<std::string> unreadable_;
};

// Fills in all but the names, by PEFT's rules. Returns the fields whose regular expression only
// Python can read. They have left nothing out.
std::vector<std::string> match_modules(std::vector<PeftModule>& modules, const Fields& config) {
  ModuleMatcher matcher{modules, config};
  matcher.leave_out("exclude_modules", true);
  matcher.leave_out("target_modules", false);
  matcher.leave_out_other_layers();
  matcher.find_keys("rank_pattern", &PeftModule::rank_key);
  matcher.find_keys("alpha_pattern", &PeftModule::alpha_key);
  return matcher.unreadable();
}

constexpr int64_t highest_rank = 1 << 16;
constexpr int64_t default_rank_and_alpha = 8;

// Fields that are read here, or that leave the arithmetic of a loaded adapter alone.
constexpr std::array<std::string_view, 32> understood_fields{"alpha_pattern",
                                                             "astra_config",
                                                             "auto_mapping",
                                                             "base_model_name_or_path",
                                                             "bias",
                                                             "corda_config",
                                                             "ensure_weight_tying",
                                                             "eva_config",
                                                             "exclude_modules",
                                                             "fan_in_fan_out",
                                                             "inference_mode",
                                                             "init_lora_weights",
                                                             "layers_pattern",
                                                             "layers_to_transform",
                                                             "loftq_config",
                                                             "lora_alpha",
                                                             "lora_dropout",
                                                             "lora_ga_config",
                                                             "megatron_core",
                                                             "modules_to_save",
                                                             "peft_type",
                                                             "peft_version",
                                                             "qalora_group_size",
                                                             "r",
                                                             "rank_pattern",
                                                             "revision",
                                                             "runtime_config",
                                                             "target_modules",
                                                             "task_type",
                                                             "trainable_token_indices",
                                                             "use_qalora",
                                                             "use_rslora"};

// LoraConfig's other fields, and what they ask for when they are set.
constexpr std::array<std::pair<const char*, const char*>, 11> other_methods{{
    {"use_dora", "DoRA"},
    {"lora_bias", "a bias on LoRA's matrices"},
    {"target_parameters", "LoRA on parameters in place of modules"},
    {"layer_replication", "repeated layers"},
    {"alora_invocation_tokens", "activated LoRA"},
    {"megatron_config", "Megatron's layers"},
    {"use_bdlora", "block-diagonal LoRA"},
    {"arrow_config", "routing between adapters"},
    {"velora_config", "VeLoRA"},
    {"monteclora_config", "MonteCLoRA"},
    {"kasa_config", "KaSA"},
}};

// PiSSA, OLoRA, LoftQ and their like also change the model's own weights, and MiCA freezes B.
constexpr std::array<std::string_view, 4> plain_starts{"gaussian", "eva", "orthogonal", "nora"};

constexpr std::string_view merge_in_peft =
    "If PEFT can merge the adapter (merge_and_unload), name the merged model instead";

[[noreturn]] void reject_method(const Fields& config, const std::string& key,
                                std::string_view method) {
  config.reject(key, fmt::format("longtune does not support {}. {}", method, merge_in_peft));
}

void refuse_other_methods(const Fields& config) {
  if (config.text("peft_type", "LORA") != "LORA")
    reject_method(config, "peft_type", "other methods than LORA");
  for (const auto& [key, method] : other_methods) {
    if (config.is_set(key)) reject_method(config, key, method);
  }
  const std::string start = "init_lora_weights";
  if (config.has(start) && config.at(start).is_string() &&
      !named<int>(plain_starts, config.text(start))) {
    reject_method(config, start, "starts that change the model's weights or freeze a matrix");
  }
}

std::vector<std::string> unknown_fields(const Fields& config) {
  std::vector<std::string> unknown;
  for (const std::string& key : config.keys()) {
    if (config.is_set(key) && !named<int>(understood_fields, key)) unknown.push_back(shown(key));
  }
  return unknown;
}

void read_targets(Lora& lora, const LoraSites& sites, const StoredTensors& tensors) {
  const std::vector<std::string> projections = sites.projections();
  const Path& path = tensors.source();
  for (const auto& item : tensors.all()) {
    const std::string_view projection = projection_of(module_of(item.first));
    if (item.first.find("lora_") == std::string::npos) {
      const auto holds_it = [&](const std::string& module) {
        return belongs_to(item.first, module, false) || belongs_to(item.first, module, true);
      };
      if (std::ranges::any_of(sites.whole_modules, holds_it)) continue;
      refuse(
          "{} holds {}, but beside LoRA longtune takes only the embedding, the head and norms. {}.",
          path.string(), tensors.naming().outside(item.first), merge_in_peft);
    }
    if (std::ranges::count(projections, projection) == 0) {
      refuse("{} holds {}, but LoRA is supported only on {}. {}.", path.string(),
             tensors.naming().outside(item.first), fmt::join(projections, ", "), merge_in_peft);
    }
    lora.targets.emplace(projection);
    lora.on_bare_model = !item.first.starts_with(name_in_adapter(decoder_prefix, false));
  }
  if (lora.targets.empty()) refuse("{} holds no tensors of LoRA.", path.string());
}

Lora::Size configured_size(const PeftModule& module, const Fields& config, const Lora& lora) {
  Lora::Size size{lora.rank, lora.alpha};
  if (!module.rank_key.empty())
    size.rank = config.object("rank_pattern").integer(module.rank_key, 1, highest_rank);
  if (!module.alpha_key.empty())
    size.alpha = config.object("alpha_pattern").positive(module.alpha_key);
  return size;
}

// Returns the fields that could not be followed. The tensors then say what is adapted.
std::vector<std::string> read_modules(Lora& lora, const Fields& config, const LoraSites& sites,
                                      const StoredTensors& tensors, const Naming& naming) {
  std::vector<std::string> names = sites.modules;
  std::erase_if(
      names, [&](const std::string& name) { return !lora.targets.contains(projection_of(name)); });
  std::vector<PeftModule> modules;
  modules.reserve(names.size());
  for (const std::string& name : names)
    modules.push_back({naming.outside(name_in_peft(name, lora.on_bare_model))});
  std::vector<std::string> unreadable = match_modules(modules, config);

  size_t usual = 0;
  for (size_t index = 0; index < names.size(); ++index) {
    const PeftModule& module = modules[index];
    const std::string weight = name_in_adapter(names[index] + ".weight", lora.on_bare_model);
    const bool is_stored = tensors.all().contains(lora_name(weight, 'A'));
    if (is_stored && !module.left_out_by.empty()) {
      config.reject(module.left_out_by,
                    fmt::format("the adapter has weights for {} too, which PEFT would leave out. "
                                "Restore the config that it was saved with",
                                module.name));
    }
    if (!module.left_out_by.empty() || (!is_stored && !unreadable.empty())) continue;
    const Lora::Size size = lora.modules[names[index]] = configured_size(module, config, lora);
    if (size == Lora::Size{lora.rank, lora.alpha}) ++usual;
  }
  if (usual == names.size()) lora.modules.clear();
  return unreadable;
}

}  // namespace

PeftConfig::PeftConfig(const Path& folder)
    : path_(folder / adapter_config_file), json_(std::make_shared<Json>(read_json(path_))) {
  refuse_other_methods(fields());
}

Lora PeftConfig::lora_on(const LoraSites& sites, const StoredTensors& tensors,
                         std::vector<std::string>& warnings) const {
  const Fields config = fields();
  if (config.text("bias", "none") != "none" && sites.has_biases)
    reject_method(config, "bias", "a model's biases in an adapter");
  Lora lora{config.integer("r", 1, highest_rank, default_rank_and_alpha),
            config.positive("lora_alpha", default_rank_and_alpha),
            config.number("lora_dropout", 0),
            config.flag("use_rslora", false),
            {}};
  if (lora.dropout < 0 || lora.dropout >= 1)
    config.reject("lora_dropout", "must be at least 0 and below 1");
  read_targets(lora, sites, tensors);
  for (const std::string& field : read_modules(lora, config, sites, tensors, naming)) {
    warnings.push_back(
        fmt::format("{}: longtune cannot read the pattern in {}, and applies every tensor of the "
                    "adapter. So does PEFT, unless the config was edited.",
                    path_.string(), field));
  }
  if (const auto unknown = unknown_fields(config); !unknown.empty()) {
    warnings.push_back(fmt::format("{}: longtune ignores {}, which PEFT 0.22 does not know either.",
                                   path_.string(), fmt::join(unknown, ", ")));
  }
  return lora;
}

}  // namespace longtune
