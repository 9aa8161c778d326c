#include "inputs/lora_options.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace longtune {
namespace {

std::set<std::string, std::less<>> chosen_targets(const Options& options) {
  std::set<std::string, std::less<>> targets;
  for (const std::string& name : options.list("lora_target_modules")) {
    if (name == "all-linear") {
      for (const std::string_view projection : projection_names) targets.emplace(projection);
    } else if (std::count(projection_names.begin(), projection_names.end(), name) > 0) {
      targets.insert(name);
    } else {
      refuse("--lora_target_modules names {}, but LoRA is supported on {}, or all-linear.",
             shown(name), fmt::join(projection_names, ", "));
    }
  }
  return targets;
}

}  // namespace

Lora chosen_lora(const Options& options) {
  return {options.integer("lora_r"),      options.number("lora_alpha"),
          options.number("lora_dropout"), options.flag("use_rslora"),
          chosen_targets(options),        options.command() == Command::embed};
}

void reconcile(Lora& stored, const Options& options) {
  const Lora asked = chosen_lora(options);
  const auto agree = [&](const char* option, const Json& own, const Json& chosen) {
    if (!options.given(option) || own == chosen) return;
    refuse("--{} is {}, but --adapter has {}. Leave the option out.", option, shown(chosen),
           shown(own));
  };
  agree("lora_r", stored.rank, asked.rank);
  agree("use_rslora", stored.rank_stabilized, asked.rank_stabilized);
  agree("lora_alpha", stored.alpha, asked.alpha);
  agree("lora_target_modules", stored.targets, asked.targets);
  if (options.given("lora_dropout")) stored.dropout = asked.dropout;
}

}  // namespace longtune
