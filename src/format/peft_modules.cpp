#include "format/peft_modules.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "core/error.h"

namespace longtune {
namespace {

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
      const int layer = std::stoi(name.substr(name.find_first_of("0123456789")));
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

}  // namespace

std::vector<std::string> match_modules(std::vector<PeftModule>& modules, const Fields& config) {
  ModuleMatcher matcher{modules, config};
  matcher.leave_out("exclude_modules", true);
  matcher.leave_out("target_modules", false);
  matcher.leave_out_other_layers();
  matcher.find_keys("rank_pattern", &PeftModule::rank_key);
  matcher.find_keys("alpha_pattern", &PeftModule::alpha_key);
  return matcher.unreadable();
}

}  // namespace longtune
