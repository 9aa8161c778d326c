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

double divisor_of(const ScoredCompletion& completion, const Policy& step) {
  if (step.rules.loss == PolicyLoss::dapo) return step.tokens_a_step;
  const int64_t length =
      step.rules.loss == PolicyLoss::grpo ? completion.tokens : step.rules.longest_completion;
  return static_cast<double>(length * std::ssize(step.completions));
}

struct PolicySums {
  double loss = 0;
  double tokens = 0;
  double entropy = 0;
  double kl = 0;
  double clipped_below = 0;  // tokens, as is the next
  double clipped_above = 0;
};

PolicySums sums_of(std::span<double> gradients, const Weighed& completion, const Policy& step) {
  const PolicyRules& rules = step.rules;
  const ScoredCompletion& known = completion.known;
  const bool shares_ratio = rules.level == RatioLevel::sequence;
  const double shared = shares_ratio ? completion.sequence_ratio() : 1;
  const double weight = 1 / divisor_of(known, step);
  PolicySums sums;
  for (int64_t token = 0; token < known.tokens; ++token) {
    const double own = std::exp(completion.log_ratio(token));
    const double ratio = shares_ratio ? shared : own;
    const double surprisal = completion.summary(token, TokenSummary::surprisal);
    const TokenTerm policy = clipped_term(ratio, known.advantage, rules);
    const TokenTerm kl = rules.kl_weight == 0
                             ? TokenTerm{}
                             : kl_term(surprisal - known.reference[token], own, rules);
    sums.loss += weight * (policy.value + rules.kl_weight * kl.value);
    gradients[token * TokenSummary::width + TokenSummary::surprisal] =
        -weight * (policy.slope + rules.kl_weight * kl.slope);

    ++sums.tokens;
    sums.entropy += completion.summary(token, TokenSummary::entropy);
    sums.kl += kl.value;
    if (known.advantage < 0 && ratio < lowest_ratio(rules)) ++sums.clipped_below;
    if (known.advantage > 0 && capped(ratio, rules) > highest_ratio(rules)) ++sums.clipped_above;
  }
  return sums;
}

double total(std::span<const PolicySums> all, double PolicySums::*part) {
  double sum = 0;
  for (const PolicySums& sums : all) sum += sums.*part;
  return sum;
}

double mean_over_tokens(std::span<const PolicySums> all, double PolicySums::*part) {
  return total(all, part) / std::max(total(all, &PolicySums::tokens), 1.0);
}

// `all` are the completions that count. Where they have the ratios, the means are over all of the
// step's completions.
void log_clipping(Metrics& metrics, std::span<const PolicySums> all, const Policy& step) {
  std::vector<double> below;
  std::vector<double> above;
  for (const PolicySums& sums : all) {
    below.push_back(sums.clipped_below / sums.tokens);
    above.push_back(sums.clipped_above / sums.tokens);
  }
  const bool by_tokens = step.rules.level == RatioLevel::token;
  if (!by_tokens) below.resize(step.completions.size());
  const auto mean = [&](double PolicySums::*part, const std::vector<double>& fractions) {
    if (by_tokens) return mean_over_tokens(all, part);
    return std::reduce(fractions.begin(), fractions.end()) /
           static_cast<double>(step.completions.size());
  };
  const double low = metrics["clip_ratio/low_mean"] = mean(&PolicySums::clipped_below, below);
  const double high = metrics["clip_ratio/high_mean"] = mean(&PolicySums::clipped_above, above);
  metrics["clip_ratio/region_mean"] = low + high;
  if (all.empty()) return;
  metrics["clip_ratio/low_min"] = std::ranges::min(below);
  metrics["clip_ratio/high_max"] = std::ranges::max(above);
}

}  // namespace

double Policy::loss(std::span<double> gradients, std::span<const double> summaries,
                    Metrics& metrics) const {
  std::ranges::fill(gradients, 0);
  std::vector<PolicySums> all;
  size_t first = 0;
  for (const ScoredCompletion& completion : completions) {
    if (completion.counts)
      all.push_back(
          sums_of(gradients.subspan(first), {completion, summaries.subspan(first)}, *this));
    first += completion.tokens * TokenSummary::width;
  }
  metrics["entropy"] = mean_over_tokens(all, &PolicySums::entropy);
  if (rules.kl_weight != 0) metrics["kl"] = mean_over_tokens(all, &PolicySums::kl);
  log_clipping(metrics, all, *this);
  return total(all, &PolicySums::loss);
}

}  // namespace longtune
