#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "objective/summaries.h"

namespace longtune {

// GRPO's losses differ only in what a token's term is divided by.
enum class PolicyLoss {
  dapo,     // the tokens of an average step of its round
  grpo,     // the tokens of its completion, and the step's completions
  dr_grpo,  // the tokens that the step's completions could have had
};
inline constexpr std::array<std::string_view, 3> policy_loss_names{"dapo", "grpo", "dr_grpo"};

// Whether each token has its own ratio of new to old probability, or a completion's tokens share
// their geometric mean, as in GSPO.
enum class RatioLevel { token, sequence };
inline constexpr std::array<std::string_view, 2> ratio_level_names{"token", "sequence"};

struct PolicyRules {
  PolicyLoss loss = PolicyLoss::dapo;
  RatioLevel level = RatioLevel::token;
  double clip_below = 0;
  std::optional<double> clip_above;  // `clip_below` if left out
  std::optional<double> largest_ratio;
  double kl_weight = 0;
  bool weighs_kl_by_ratio = true;
  int64_t longest_completion = 0;
};

// What the loss knows of a completion before it goes through the model.
struct ScoredCompletion {
  int64_t tokens = 0;
  double advantage = 0;
  bool counts = true;  // A masked one has no loss, and is in no mean over tokens.
  // Its tokens' surprisals under the model that wrote it, unless that is still the model in
  // training, and under the reference model, if the loss has a KL term.
  std::span<const double> old = {};
  std::span<const double> reference = {};
};

// GRPO's loss over the completions of a step. Each of their tokens has a summary of its own.
struct Policy {
  const PolicyRules& rules;
  std::span<const ScoredCompletion> completions;
  double tokens_a_step;  // that count, on average over the round

  // As a SampleLoss. Leaves the entropy, the KL term and the clip ratios in `metrics`, under TRL's
  // names.
  double loss(std::span<double> gradients, std::span<const double> summaries,
              Metrics& metrics) const;
};

}  // namespace longtune
