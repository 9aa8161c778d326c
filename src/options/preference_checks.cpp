#include "options/preference_checks.h"

#include <set>

#include "core/error.h"
#include "core/text.h"
#include "objective/preference_losses.h"
#include "options/options.h"

namespace longtune {
namespace {

void check_smoothing(const PreferenceLoss& loss, double smoothing) {
  const auto reject = [&](std::string_view wanted) {
    refuse("--label_smoothing is {}, but --loss_type {} needs a value {}.", smoothing, loss.name,
           wanted);
  };
  if (loss.smoothing == PreferenceLoss::Smoothing::above_zero && smoothing == 0)
    reject("above 0, such as 0.001");
  if (loss.smoothing == PreferenceLoss::Smoothing::below_half && smoothing >= 0.5)
    reject("below 0.5: it is the fraction of the pairs that are labelled the wrong way round");
}

std::set<std::string_view> ignored_options(const PreferenceRules& rules, const Options& options) {
  std::set<std::string_view> ignored;
  for (const PreferenceLoss& loss : preference_losses()) {
    for (const std::string_view name : loss.options) {
      if (options.given(name)) ignored.insert(name);
    }
  }
  for (const std::string& loss : rules.losses) {
    for (const std::string_view name : preference_loss(loss).options) ignored.erase(name);
  }
  return ignored;
}

}  // namespace

void check_preference_options(Settings& settings) {
  const PreferenceRules& rules = settings.preference;
  if (rules.losses.empty()) refuse("--loss_type is empty. Name a loss, such as sigmoid.");
  const std::string losses = fmt::format("--loss_type {}", fmt::join(rules.losses, " "));
  if (!rules.weights.empty() && rules.weights.size() != rules.losses.size()) {
    refuse("--loss_weights has {}, but {} needs {}. Give one for each loss.",
           counted(std::ssize(rules.weights), "value"), losses, rules.losses.size());
  }
  for (const std::string& name : rules.losses)
    check_smoothing(preference_loss(name), rules.label_smoothing);
  if (const auto ignored = ignored_options(rules, *settings.origin); !ignored.empty()) {
    settings.notes.push_back(
        fmt::format("No effect with {}: {}.", losses, fmt::join(ignored, ", ")));
  }
}

}  // namespace longtune
