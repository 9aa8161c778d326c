#include "inputs/lora_options.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace longtune {
namespace {

std::set<std::string, std::less<>> chosen_targets(const std::vector<std::string>& names,
                                                  const LoraSites& sites) {
  const std::vector<std::string> projections = sites.projections();
  std::set<std::string, std::less<>> targets;
  for (const std::string& name : names) {
    if (name == "all-linear") {
      targets.insert(projections.begin(), projections.end());
    } else if (std::ranges::count(projections, name) > 0) {
      targets.insert(name);
    } else {
      refuse("--lora_target_modules names {}, but LoRA is supported on {}, or all-linear.",
             shown(name), fmt::join(projections, ", "));
    }
  }
  return targets;
}

}  // namespace

Lora chosen_lora(const LoraSettings& settings, const LoraSites& sites) {
  return {.rank = settings.rank.value,
          .alpha = settings.alpha.value,
          .dropout = settings.dropout.value,
          .rank_stabilized = settings.rank_stabilized.value,
          .targets = chosen_targets(settings.targets.value, sites),
          .on_bare_model = settings.on_bare_model};
}

void reconcile(Lora& stored, const LoraSettings& settings, const LoraSites& sites) {
  const Lora asked = chosen_lora(settings, sites);
  const auto agree = [](const char* option, bool given, const Json& own, const Json& chosen) {
    if (!given || own == chosen) return;
    refuse("--{} is {}, but --adapter has {}. Leave the option out.", option, shown(chosen),
           shown(own));
  };
  agree("lora_r", settings.rank.given, stored.rank, asked.rank);
  agree("use_rslora", settings.rank_stabilized.given, stored.rank_stabilized,
        asked.rank_stabilized);
  agree("lora_alpha", settings.alpha.given, stored.alpha, asked.alpha);
  agree("lora_target_modules", settings.targets.given, stored.targets, asked.targets);
  if (settings.dropout.given) stored.dropout = asked.dropout;
}

}  // namespace longtune
