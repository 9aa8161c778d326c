#include "generate/sampling.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <vector>

#include "core/error.h"
#include "core/random.h"

namespace longtune {
namespace {

void penalize(std::span<float> logits, std::span<const int32_t> so_far, float penalty) {
  std::vector<int32_t> seen{so_far.begin(), so_far.end()};
  std::ranges::sort(seen);
  seen.erase(std::unique(seen.begin(), seen.end()), seen.end());
  for (const int32_t id : seen)
    logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
}

float kth_largest(std::span<const float> values, int64_t k) {
  std::vector<float> largest(static_cast<size_t>(k));
  std::ranges::partial_sort_copy(values, largest, std::greater<>{});
  return largest.back();
}

double sum_from(float least, std::span<const float> weights) {
  double sum = 0;
  for (const float weight : weights) sum += weight >= least ? weight : 0;
  return sum;
}

// Top-p: of the fewest weights that make up this share of the total, the smallest.
float least_of_nucleus(std::span<const float> weights, double share) {
  const double total = sum_from(0, weights);
  // All smaller ones together are less than what is left out, so they need no sorting.
  const double negligible =
      std::min((1 - share) * total / static_cast<double>(weights.size()), 1.0);
  std::vector<float> large;
  std::ranges::copy_if(weights, std::back_inserter(large),
                       [&](float weight) { return weight >= negligible; });
  std::ranges::sort(large, std::greater<>{});
  double sum = 0;
  for (const float weight : large) {
    sum += weight;
    if (sum >= share * total) return weight;
  }
  return large.back();
}

}  // namespace

int32_t Sampling::choose(std::span<float> logits, std::span<const int32_t> so_far,
                         uint64_t key) const {
  if (repetition_penalty != 1) penalize(logits, so_far, static_cast<float>(repetition_penalty));
  auto chosen = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  const float peak = logits[chosen];
  if (!std::isfinite(peak) ||
      std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    fail(Failure::run, "The model's logits are not finite. Check its weights.");
  }
  if (temperature == 0) return chosen;

  const bool has_top_k = top_k > 0 && top_k < std::ssize(logits);
  const float least_logit = has_top_k ? kth_largest(logits, top_k) : -HUGE_VALF;
  const std::span<float> weights = logits;  // The likeliest token's is 1.
  for (float& value : weights) {
    value = value < least_logit ? 0 : std::exp(static_cast<float>((value - peak) / temperature));
  }
  const float least =
      std::max(static_cast<float>(min_p), top_p < 1 ? least_of_nucleus(weights, top_p) : 0);

  // The draw walks the vocabulary in order, so rounding can only move the edges between tokens.
  double rest = uniform(key) * sum_from(least, weights);
  for (int32_t id = 0; id < std::ssize(weights) && rest >= 0; ++id) {
    if (weights[id] < least || weights[id] == 0) continue;
    chosen = id;
    rest -= weights[id];
  }
  return chosen;
}

}  // namespace longtune
