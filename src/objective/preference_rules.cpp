#include "objective/preference_rules.h"

#include <algorithm>

#include "objective/preference_losses.h"

namespace longtune {
namespace {

bool any_loss_needs(const PreferenceRules& rules, PreferenceLoss::Needs what) {
  return std::ranges::any_of(
      rules.losses, [&](const std::string& name) { return preference_loss(name).needs == what; });
}

}  // namespace

bool PreferenceRules::needs_reference() const {
  return any_loss_needs(*this, PreferenceLoss::Needs::reference);
}

bool PreferenceRules::needs_prompts() const {
  return any_loss_needs(*this, PreferenceLoss::Needs::prompts);
}

}  // namespace longtune
