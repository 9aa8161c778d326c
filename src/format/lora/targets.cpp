#include "format/lora/targets.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "core/error.h"

namespace longtune {
namespace {

constexpr const char* modules_key = "target_modules";
constexpr const char* parameters_key = "target_parameters";
constexpr std::string_view fused_name = "gate_up_proj";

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

bool ends_in(std::string_view name, std::string_view ending) {
  if (!name.ends_with(ending)) return false;
  name.remove_suffix(ending.size());
  return name.empty() || name.ends_with('.');
}

bool is_among(const std::vector<std::string>& endings, std::string_view name) {
  return std::ranges::any_of(endings, [&](const auto& ending) { return ends_in(name, ending); });
}

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('.') + 1); }

std::string matrix_of(const PeftModule& module) {
  return module.name + std::string{parameter_suffix(module.module)};
}

// Each of the old names, with the parameter that PEFT takes it for.
auto renamings_of(const UnfusedNames& old) {
  using Renaming = std::pair<std::string_view, std::string_view>;
  return std::array{Renaming{old.router, "gate.weight"}, Renaming{old.gate, fused_name},
                    Renaming{old.up, fused_name}, Renaming{old.down, "down_proj"}};
}

class TargetMatcher {
 public:
  TargetMatcher(const Fields& config, const LoraSites& sites, std::vector<PeftModule> modules)
      : config_(config), sites_(sites), found_{std::move(modules)} {}

  PeftTargets match(Lora::Size usual) && {
    if (config_.is_set(parameters_key)) named_parameters_ = config_.texts(parameters_key);
    if (config_.has(modules_key) && !config_.at(modules_key).is_string())
      names_ = config_.texts(modules_key);
    if (const UnfusedNames* old = unfused_names_in(sites_.model_type)) convert(*old);
    note_idle_names();
    leave_out("exclude_modules", true);
    choose_modules();
    leave_out_other_layers();
    choose_parameters();
    for (PeftModule& module : found_.modules) module.size = usual;
    apply_patterns("rank_pattern", &Lora::Size::rank, [](const Fields& ranks, const auto& key) {
      return ranks.integer(key, 1, highest_lora_rank);
    });
    apply_patterns("alpha_pattern", &Lora::Size::alpha,
                   [](const Fields& alphas, const auto& key) { return alphas.positive(key); });
    return std::move(found_);
  }

 private:
  bool reaches_a_linear_layer(std::string_view ending) const {
    return std::ranges::any_of(found_.modules, [&](const PeftModule& module) {
      return !module.is_parameter && ends_in(module.name, ending);
    });
  }

  bool reaches_a_matrix(std::string_view ending) const {
    return std::ranges::any_of(found_.modules, [&](const PeftModule& module) {
      return ends_in(matrix_of(module), ending);
    });
  }

  // Of what a pattern matches, PEFT keeps only the last parts, which then count in every layer.
  std::vector<std::string> last_parts_matching(const std::regex& pattern,
                                               const UnfusedNames& old) const {
    std::set<std::string> parts;
    const auto take = [&](const std::string& name) {
      if (std::regex_match(name, pattern)) parts.emplace(last_part(name));
    };
    for (const PeftModule& module : found_.modules) {
      take(module.name);
      const std::string_view own = last_part(module.name);
      for (const auto& [before, now] : renamings_of(old)) {
        if (is_of_experts(module.module) && own == now)
          take(module.name.substr(0, module.name.size() - own.size()).append(before));
      }
    }
    return {parts.begin(), parts.end()};
  }

  void resolve_text(const UnfusedNames& old) {
    const std::string text = config_.text(modules_key);
    if (text == all_linear) {
      names_ = all_linear_names(sites_);
    } else if (const auto pattern = compiled(text)) {
      names_ = last_parts_matching(*pattern, old);
    } else {
      for (const auto& [before, now] : renamings_of(old)) implied_parameters_.emplace_back(now);
    }
  }

  // Turns the old names among target_modules into parameters.
  void convert(const UnfusedNames& old) {
    if (config_.has(modules_key) && !names_) resolve_text(old);
    std::set<std::string_view> halves;
    for (const std::string& name : names_.value_or(std::vector<std::string>{})) {
      for (const auto& [before, now] : renamings_of(old)) {
        if (!ends_in(name, before)) continue;
        const std::string parameter = name.substr(0, name.size() - before.size()).append(now);
        if (!reaches_a_matrix(parameter)) continue;
        implied_parameters_.push_back(parameter);
        converted_.insert(name);
        if (now == fused_name) halves.insert(before);
      }
    }
    if (halves.size() == 1) {
      refuse(
          "{}: the routed experts' {} and {} are one matrix, so PEFT adapts both or neither. Name "
          "{} too.",
          config_.source(), old.gate, old.up, halves.contains(old.up) ? old.gate : old.up);
    }
    doubles_fused_ = halves.size() == 2;
  }

  void note_idle_names() {
    for (const std::string& name : names_.value_or(std::vector<std::string>{})) {
      if (!converted_.contains(name) && !reaches_a_linear_layer(name))
        found_.idle_modules.push_back(name);
    }
    for (const std::string& name : named_parameters_) {
      if (!reaches_a_matrix(name)) found_.idle_parameters.push_back(name);
    }
  }

  template <typename Test>
  void leave_out_if(const std::string& field, Test test) {
    for (PeftModule& module : found_.modules) {
      if (module.left_out_by.empty() && test(module.name)) module.left_out_by = field;
    }
  }

  // The field is a list of names' endings, or a pattern for whole names.
  void leave_out(const std::string& field, bool those_named) {
    if (!config_.is_set(field)) return;
    if (!config_.at(field).is_string()) {
      const auto endings = config_.texts(field);
      leave_out_if(field, [&](const auto& name) { return is_among(endings, name) == those_named; });
    } else if (config_.text(field).empty() || config_.text(field) == all_linear) {
      return;
    } else if (const auto pattern = compiled(config_.text(field))) {
      leave_out_if(
          field, [&](const auto& name) { return std::regex_match(name, *pattern) == those_named; });
    } else {
      found_.unreadable.push_back(field);
    }
  }

  void choose_modules() {
    if (names_ && (!names_->empty() || !named_parameters_.empty())) {
      leave_out_if(modules_key, [&](const auto& name) { return !is_among(*names_, name); });
    } else {
      leave_out(modules_key, false);
    }
    // PEFT has default modules for some families, and none for others.
    if (config_.has(modules_key) || named_parameters_.empty()) return;
    for (PeftModule& module : found_.modules) module.is_implied = true;
  }

  // PEFT spares a module that target_modules names in full.
  void leave_out_other_layers() {
    const std::string field = "layers_to_transform";
    if (!config_.has(field) || config_.at(field).empty()) return;
    if (config_.has(modules_key) && !names_) return;
    const Json layers =
        config_.at(field).is_array() ? config_.at(field) : Json::array({config_.at(field)});
    leave_out_if(field, [&](const std::string& name) {
      const std::optional<int64_t> number = layer_of(name);
      const Json layer = number ? Json(*number) : Json{};
      return std::count(layers.begin(), layers.end(), layer) == 0 &&
             (!names_ || std::ranges::count(*names_, name) == 0);
    });
  }

  // No other field keeps LoRA off a parameter that is a target.
  void choose_parameters() {
    for (PeftModule& module : found_.modules) {
      const std::string matrix = matrix_of(module);
      const bool is_named = is_among(named_parameters_, matrix);
      if (is_named || is_among(implied_parameters_, matrix)) {
        module = {
            .module = module.module, .name = matrix, .is_parameter = true, .is_implied = !is_named};
      } else if (module.is_parameter) {
        module.left_out_by = config_.has(parameters_key) ? parameters_key : modules_key;
      }
    }
  }

  // A module takes the first key that matches the end of its name. Where PEFT has fused gate and
  // up, it sets a key of its own, which gives the matrix what the two would have had together.
  template <typename Value, typename Read>
  void apply_patterns(const std::string& field, Value Lora::Size::*part, Read read) {
    const std::string fused_key = fmt::format(R"(.*\.{})", fused_name);
    std::vector<std::string> keys;
    if (config_.is_set(field)) keys = config_.object(field).keys();
    if (doubles_fused_) keys.push_back(fused_key);
    std::set<std::string_view> settled;
    for (const std::string& key : keys) {
      const auto pattern = compiled(fmt::format(R"((?:.*\.)?(?:{}))", key));
      if (!pattern) {
        refuse("{}: longtune cannot read the pattern {} in {}. Give the modules' names instead.",
               config_.source(), shown(key), field);
      }
      for (PeftModule& module : found_.modules) {
        if (!module.left_out_by.empty() || settled.contains(module.module)) continue;
        if (!std::regex_match(module.name, *pattern)) continue;
        Value& value = module.size.*part;
        value = doubles_fused_ && key == fused_key ? 2 * value : read(config_.object(field), key);
        settled.insert(module.module);
      }
    }
  }

  const Fields& config_;
  const LoraSites& sites_;
  PeftTargets found_;
  std::optional<std::vector<std::string>> names_;  // target_modules, if it is or comes to a list
  std::vector<std::string> named_parameters_;
  std::vector<std::string> implied_parameters_;
  std::set<std::string> converted_;  // those of `names_` that imply them
  bool doubles_fused_ = false;
};

}  // namespace

const UnfusedNames* unfused_names_in(std::string_view model_type) {
  static constexpr UnfusedNames mixtral{"w1", "w3", "w2"};
  static constexpr UnfusedNames qwen{"gate_proj", "up_proj", "down_proj"};
  if (model_type == "mixtral") return &mixtral;
  constexpr std::array<std::string_view, 3> qwens{"qwen2_moe", "qwen3_moe", "qwen3_next"};
  return std::ranges::count(qwens, model_type) > 0 ? &qwen : nullptr;
}

std::vector<std::string> all_linear_names(const LoraSites& sites) {
  std::vector<std::string> names;
  const auto add = [&](std::string_view name) {
    if (std::ranges::count(names, name) == 0) names.emplace_back(name);
  };
  for (const std::string& module : sites.modules) {
    if (!sites.parameters.contains(module)) add(projection_of(module));
  }
  if (const UnfusedNames* old = unfused_names_in(sites.model_type); old && sites.has_experts()) {
    for (const auto& [before, now] : renamings_of(*old)) add(before);
  }
  return names;
}

PeftTargets match_targets(const Fields& config, const Lora& lora, const LoraSites& sites,
                          const Naming& naming) {
  std::vector<PeftModule> modules;
  modules.reserve(sites.modules.size());
  for (const std::string& module : sites.modules) {
    modules.push_back({.module = module,
                       .name = naming.outside(name_in_peft(module, lora.on_bare_model)),
                       .is_parameter = sites.parameters.contains(module)});
  }
  return TargetMatcher{config, sites, std::move(modules)}.match({lora.rank, lora.alpha});
}

}  // namespace longtune
