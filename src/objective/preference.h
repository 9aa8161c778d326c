#pragma once

#include <span>

#include "format/token_store.h"
#include "objective/preference_rules.h"
#include "objective/summaries.h"

namespace longtune {

// The tokens of some pairs' chosen samples, for the losses that are means over tokens.
struct ChosenTokens {
  int64_t pairs = 0;
  int64_t of_answers = 0;
  int64_t of_texts = 0;  // with the prompts

  void add(std::span<const Sample> samples);
};

// The loss over a batch of pairs. Samples come in turn, the chosen and then the rejected.
class Preference {
 public:
  // `reference` has each answer's surprisal, minus its log-probability, under the model that
  // training started from. It is empty if no loss needs it. A mean over tokens is taken as this
  // batch's share of the mean over the `whole`, which by default is the batch itself.
  Preference(const PreferenceRules& rules, std::span<const Sample> samples,
             std::span<const double> reference = {}, ChosenTokens whole = {});

  // The samples as they must go through the model, which gives the summaries below.
  std::span<const Sample> samples_to_score() const { return scored_; }

  std::vector<double> answer_surprisals(std::span<const double> summaries) const;
  // As a SampleLoss. Leaves the rewards in `metrics`, under TRL's names.
  double loss(std::span<double> gradients, std::span<const double> summaries,
              Metrics& metrics) const;

 private:
  // Calls `visit(index, pair, part)` for each summary that is an addend of a part's surprisal.
  void each_surprisal(const auto& visit) const;

  const PreferenceRules& rules_;
  std::span<const Sample> samples_;
  std::span<const double> reference_;
  ChosenTokens whole_;
  std::vector<Sample> scored_;
};

}  // namespace longtune
