#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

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
class Policy {
 public:
  // `tokens_a_step` are those that count, on average over the round.
  Policy(const PolicyRules& rules, std::vector<ScoredCompletion> completions, double tokens_a_step);

  // As a SampleLoss.
  double loss(std::span<double> gradients, std::span<const double> summaries,
              std::span<const int64_t> changed);
  // Once all completions have their loss: the entropy, the KL term and the clip ratios, under TRL's
  // names.
  Metrics metrics() const;

 private:
  // Over the tokens of one completion. All are 0 if it does not count.
  struct Sums {
    double loss = 0;
    double tokens = 0;
    double entropy = 0;
    double kl = 0;
    double clipped_below = 0;
    double clipped_above = 0;
  };

  Sums sums_of(std::span<double> gradients, const ScoredCompletion& known,
               std::span<const double> summaries) const;
  double divisor_of(const ScoredCompletion& completion) const;
  double total(double Sums::*part) const;
  double mean_over_tokens(double Sums::*part) const;
  std::vector<double> fractions(double Sums::*clipped) const;
  double clip_ratio(double Sums::*clipped) const;

  const PolicyRules& rules_;
  std::vector<ScoredCompletion> completions_;
  double tokens_a_step_;
  std::vector<size_t> starts_{0};  // of each completion among the summaries, and then the end
  std::vector<Sums> sums_;
};

}  // namespace longtune
