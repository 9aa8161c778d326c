#pragma once

#include <span>
#include <string_view>

#include "objective/dual.h"
#include "objective/preference_rules.h"
#include "objective/summaries.h"

namespace longtune {

// What the losses know of one pair.
struct ScoredPair {
  // Everything here is a function of these parts' surprisals. The prompt is all of the chosen
  // sample that is not its answer.
  enum Part : size_t { chosen_answer, rejected_answer, prompt, parts };
  using Number = Dual<parts>;

  struct Answer {
    Number log_p;
    Number log_ratio;  // of the model's probability to the reference model's
    Number reward;     // beta times that
    double tokens = 0;

    Number mean_log_p() const { return log_p / tokens; }
    Number mean_log_ratio() const { return log_ratio / tokens; }
  };

  Answer chosen;
  Answer rejected;
  // The surprisal of the chosen answer, and of the prompt with it, over the tokens that an average
  // pair has there. The mean of either over the pairs is thus a mean over their tokens.
  Number answer_nll;
  Number text_nll;

  Number margin() const { return chosen.reward - rejected.reward; }
};

// One value of --loss_type.
struct PreferenceLoss {
  enum class Needs { reference, prompts, nothing };
  // The values of --label_smoothing that the formula is defined for.
  enum class Smoothing { any, above_zero, below_half };

  std::string_view name;
  ScoredPair::Number (*of_pair)(const ScoredPair&, const PreferenceRules&);
  std::vector<std::string_view> options = {};  // that it reads, other than --beta
  Smoothing smoothing = Smoothing::any;
  Needs needs = Needs::reference;
  Metrics (*own_metrics)(const ScoredPair&) = nullptr;
};

std::span<const PreferenceLoss> preference_losses();
std::vector<std::string_view> preference_loss_names();
// The name must be one of those.
const PreferenceLoss& preference_loss(std::string_view name);

}  // namespace longtune
