#include "objective/advantages.h"

#include <cmath>

namespace longtune {
namespace {

using SomeRewards = std::vector<std::optional<double>>;

// Of the values that are there. The deviation divides by n - 1, and is 0 for a single value.
struct Spread {
  int64_t count = 0;
  double mean = 0;
  double deviation = 0;

  explicit Spread(std::span<const std::optional<double>> values) {
    double sum = 0;
    for (const std::optional<double>& value : values) {
      count += value ? 1 : 0;
      sum += value.value_or(0);
    }
    if (count > 0) mean = sum / static_cast<double>(count);
    double squares = 0;
    for (const std::optional<double>& value : values)
      squares += std::pow(value.value_or(mean) - mean, 2);
    if (count > 1) deviation = std::sqrt(squares / static_cast<double>(count - 1));
  }

  double divisor() const { return deviation + 1e-4; }
  bool is_flat() const { return deviation <= 1e-8; }
};

// The spread of each value's own group.
std::vector<Spread> spreads_in_groups(const SomeRewards& values, int64_t group_size) {
  std::vector<Spread> spreads;
  for (const Span group : Parts{{0, std::ssize(values)}, group_size})
    spreads.resize(group.end, Spread{std::span{values}.subspan(group.begin, group.size())});
  return spreads;
}

// A completion that every function has passed over has no sum.
SomeRewards weighted_sums(std::span<const Rewards> functions, std::span<const double> weights) {
  SomeRewards sums(functions.front().values.size());
  for (size_t function = 0; function < functions.size(); ++function) {
    const double weight = weights.empty() ? 1 : weights[function];
    for (size_t at = 0; at < sums.size(); ++at) {
      if (const auto value = functions[function].values[at])
        sums[at] = sums[at].value_or(0) + weight * *value;
    }
  }
  return sums;
}

std::vector<Rewards> standardized(std::span<const Rewards> functions, int64_t group_size) {
  std::vector<Rewards> all{functions.begin(), functions.end()};
  for (Rewards& function : all) {
    const std::vector<Spread> groups = spreads_in_groups(function.values, group_size);
    for (size_t at = 0; at < groups.size(); ++at) {
      if (auto& value = function.values[at])
        value = (*value - groups[at].mean) / groups[at].divisor();
    }
  }
  return all;
}

void log_spread(Metrics& metrics, const SomeRewards& values, const std::string& mean_name,
                const std::string& deviation_name) {
  const Spread spread{values};
  if (spread.count > 0) metrics[mean_name] = spread.mean;
  if (spread.count > 1) metrics[deviation_name] = spread.deviation;
}

}  // namespace

std::vector<double> advantages_of(std::span<const Rewards> functions, int64_t group_size,
                                  const AdvantageRules& rules, Metrics& metrics) {
  SomeRewards sums = weighted_sums(functions, rules.weights);
  log_spread(metrics, sums, "reward", "reward_std");
  for (const auto& [name, values] : functions)
    log_spread(metrics, values, "rewards/" + name + "/mean", "rewards/" + name + "/std");

  // Standardized rewards have no group's mean left in them, and the whole round scales their sums.
  const bool normalizes_first = rules.mixing == RewardMixing::normalize_then_sum;
  if (normalizes_first) sums = weighted_sums(standardized(functions, group_size), rules.weights);
  const RewardScale scale = normalizes_first ? RewardScale::batch : rules.scale;
  const Spread round{sums};
  const std::vector<Spread> groups = spreads_in_groups(sums, group_size);

  std::vector<double> advantages(sums.size());
  double flat = 0;
  for (size_t at = 0; at < sums.size(); ++at) {
    const Spread& spread = scale == RewardScale::batch ? round : groups[at];
    if (spread.is_flat() && (spread.count > 1 || group_size == 1)) ++flat;
    if (!sums[at]) continue;
    const double distance = *sums[at] - (normalizes_first ? round : groups[at]).mean;
    advantages[at] = scale == RewardScale::none ? distance : distance / spread.divisor();
  }
  metrics["frac_reward_zero_std"] = flat / static_cast<double>(sums.size());
  return advantages;
}

}  // namespace longtune
