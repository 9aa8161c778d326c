#include "objective/policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "objective/task.h"

namespace longtune {
namespace {

// A part of a token's loss, and its derivative with respect to the token's log-probability.
struct TokenTerm {
  double value = 0;
  double slope = 0;
};

// One completion, with what the model in training says of its tokens.
struct Weighed {
  const ScoredCompletion& known;
  std::span<const double> summaries;

  double summary(int64_t token, TokenSummary::Column column) const {
    return summaries[token * TokenSummary::width + column];
  }
  double log_ratio(int64_t token) const {
    return known.old.empty() ? 0 : known.old[token] - summary(token, TokenSummary::surprisal);
  }
  double sequence_ratio() const {
    double sum = 0;
    for (int64_t token = 0; token < known.tokens; ++token) sum += log_ratio(token);
    return std::exp(sum / static_cast<double>(known.tokens));
  }
};

double lowest_ratio(const PolicyRules& rules) { return 1 - rules.clip_below; }
double highest_ratio(const PolicyRules& rules) {
  return 1 + rules.clip_above.value_or(rules.clip_below);
}
double capped(double ratio, const PolicyRules& rules) {
  return std::min(ratio, rules.largest_ratio.value_or(ratio));
}

// -min(ratio * A, clip(ratio) * A). A ratio that a completion's n tokens share gets 1 / n of each
// one's log-probability and counts n times, so its slope is the same.
TokenTerm clipped_term(double ratio, double advantage, const PolicyRules& rules) {
  const double free = capped(ratio, rules);
  const double clipped = std::clamp(ratio, lowest_ratio(rules), highest_ratio(rules));
  const double used = free * advantage <= clipped * advantage ? free : clipped;
  return {.value = -used * advantage, .slope = used == ratio ? -ratio * advantage : 0};
}

// An estimate of the KL divergence that is never negative. `gap` is the reference's log-probability
// less the model's.
TokenTerm kl_term(double gap, double ratio, const PolicyRules& rules) {
  const double estimate = std::expm1(gap) - gap;
  if (rules.weighs_kl_by_ratio) return {.value = ratio * estimate, .slope = -ratio * gap};
  return {.value = estimate, .slope = -std::expm1(gap)};
}

}  // namespace

Policy::Policy(const PolicyRules& rules, std::vector<ScoredCompletion> completions,
               double tokens_a_step)
    : rules_(rules),
      completions_(std::move(completions)),
      tokens_a_step_(tokens_a_step),
      sums_(completions_.size()) {
  for (const ScoredCompletion& completion : completions_)
    starts_.push_back(starts_.back() + completion.tokens * TokenSummary::width);
}

double Policy::loss(std::span<double> gradients, std::span<const double> summaries,
                    std::span<const int64_t> changed) {
  for (const int64_t index : changed) {
    const std::span own = gradients.subspan(starts_[index], starts_[index + 1] - starts_[index]);
    std::ranges::fill(own, 0);
    if (completions_[index].counts)
      sums_[index] = sums_of(own, completions_[index], summaries.subspan(starts_[index]));
  }
  return total(&Sums::loss);
}

Policy::Sums Policy::sums_of(std::span<double> gradients, const ScoredCompletion& known,
                             std::span<const double> summaries) const {
  const Weighed completion{known, summaries};
  const bool shares_ratio = rules_.level == RatioLevel::sequence;
  const double shared = shares_ratio ? completion.sequence_ratio() : 1;
  const double weight = 1 / divisor_of(known);
  Sums sums{.tokens = static_cast<double>(known.tokens)};
  for (int64_t token = 0; token < known.tokens; ++token) {
    const double own = std::exp(completion.log_ratio(token));
    const double ratio = shares_ratio ? shared : own;
    const double surprisal = completion.summary(token, TokenSummary::surprisal);
    const TokenTerm policy = clipped_term(ratio, known.advantage, rules_);
    const TokenTerm kl = rules_.kl_weight == 0
                             ? TokenTerm{}
                             : kl_term(surprisal - known.reference[token], own, rules_);
    sums.loss += weight * (policy.value + rules_.kl_weight * kl.value);
    gradients[token * TokenSummary::width + TokenSummary::surprisal] =
        -weight * (policy.slope + rules_.kl_weight * kl.slope);

    sums.entropy += completion.summary(token, TokenSummary::entropy);
    sums.kl += kl.value;
    if (known.advantage < 0 && ratio < lowest_ratio(rules_)) ++sums.clipped_below;
    if (known.advantage > 0 && capped(ratio, rules_) > highest_ratio(rules_)) ++sums.clipped_above;
  }
  return sums;
}

double Policy::divisor_of(const ScoredCompletion& completion) const {
  if (rules_.loss == PolicyLoss::dapo) return tokens_a_step_;
  const int64_t length =
      rules_.loss == PolicyLoss::grpo ? completion.tokens : rules_.longest_completion;
  return static_cast<double>(length * std::ssize(completions_));
}

Metrics Policy::metrics() const {
  const double low = clip_ratio(&Sums::clipped_below);
  const double high = clip_ratio(&Sums::clipped_above);
  Metrics metrics{{"entropy", mean_over_tokens(&Sums::entropy)},
                  {"clip_ratio/low_mean", low},
                  {"clip_ratio/high_mean", high},
                  {"clip_ratio/region_mean", low + high}};
  if (rules_.kl_weight != 0) metrics["kl"] = mean_over_tokens(&Sums::kl);
  if (total(&Sums::tokens) == 0) return metrics;
  metrics["clip_ratio/low_min"] = std::ranges::min(fractions(&Sums::clipped_below));
  metrics["clip_ratio/high_max"] = std::ranges::max(fractions(&Sums::clipped_above));
  return metrics;
}

double Policy::total(double Sums::*part) const {
  double sum = 0;
  for (const Sums& sums : sums_) sum += sums.*part;
  return sum;
}

double Policy::mean_over_tokens(double Sums::*part) const {
  return total(part) / std::max(total(&Sums::tokens), 1.0);
}

// Of each completion that has a ratio. Where its tokens share one, even a masked completion has.
std::vector<double> Policy::fractions(double Sums::*clipped) const {
  std::vector<double> all;
  for (const Sums& sums : sums_) {
    if (sums.tokens > 0 || rules_.level == RatioLevel::sequence)
      all.push_back(sums.*clipped / std::max(sums.tokens, 1.0));
  }
  return all;
}

double Policy::clip_ratio(double Sums::*clipped) const {
  if (rules_.level == RatioLevel::token) return mean_over_tokens(clipped);
  const std::vector<double> all = fractions(clipped);
  return std::reduce(all.begin(), all.end()) / static_cast<double>(all.size());
}

}  // namespace longtune
