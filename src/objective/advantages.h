#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "objective/summaries.h"

namespace longtune {

// Whose standard deviation divides a reward's distance from the mean of its group.
enum class RewardScale { group, batch, none };
inline constexpr std::array<std::string_view, 3> reward_scale_names{"group", "batch", "none"};

enum class RewardMixing { sum_then_normalize, normalize_then_sum };
inline constexpr std::array<std::string_view, 2> reward_mixing_names{"sum_then_normalize",
                                                                     "normalize_then_sum"};

struct AdvantageRules {
  std::vector<double> weights;  // of the reward functions; 1 each if empty
  RewardScale scale = RewardScale::group;
  RewardMixing mixing = RewardMixing::sum_then_normalize;
};

// What one reward function gave the completions of a round. It may pass some over.
struct Rewards {
  std::string name;
  std::vector<std::optional<double>> values;
};

// How much better each completion is than the others of its group, which is `group_size`
// consecutive ones. Adds the rewards' means and deviations to `metrics`, under TRL's names.
std::vector<double> advantages_of(std::span<const Rewards> functions, int64_t group_size,
                                  const AdvantageRules& rules, Metrics& metrics);

}  // namespace longtune
