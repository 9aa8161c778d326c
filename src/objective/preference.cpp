#include "objective/preference.h"

#include <cmath>

namespace longtune {
namespace {

struct Slope {
  double value;
  double derivative;
};

// `z` is the chosen answer's log-ratio less the rejected one's.
Slope loss_at(double z, PreferenceLoss kind, double beta) {
  const double margin = beta * z;
  if (kind == PreferenceLoss::hinge) return margin >= 1 ? Slope{0, 0} : Slope{1 - margin, -beta};
  if (kind == PreferenceLoss::ipo) {
    const double miss = z - 1 / (2 * beta);
    return {miss * miss, 2 * miss};
  }
  return {std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin))),
          -beta / (1 + std::exp(margin))};
}

}  // namespace

double Preference::loss(std::span<double> gradients, std::span<const double> surprisals,
                        Metrics& metrics) const {
  const double share = 2 / static_cast<double>(samples.size());
  const auto log_ratio = [&](size_t sample) { return reference[sample] - surprisals[sample]; };
  const auto weight = [&](size_t sample) {
    return kind == PreferenceLoss::ipo ? 1 / static_cast<double>(samples[sample].trained_tokens())
                                       : 1;
  };
  double mean = 0;
  metrics.clear();
  for (size_t chosen = 0, rejected = 1; rejected < samples.size(); chosen += 2, rejected += 2) {
    const double z = weight(chosen) * log_ratio(chosen) - weight(rejected) * log_ratio(rejected);
    const Slope pair = loss_at(z, kind, beta);
    mean += share * pair.value;
    gradients[chosen] = -share * pair.derivative * weight(chosen);
    gradients[rejected] = share * pair.derivative * weight(rejected);

    metrics["rewards/chosen"] += share * beta * log_ratio(chosen);
    metrics["rewards/rejected"] += share * beta * log_ratio(rejected);
    metrics["rewards/margins"] += share * beta * (log_ratio(chosen) - log_ratio(rejected));
    metrics["rewards/accuracies"] += log_ratio(chosen) > log_ratio(rejected) ? share : 0;
    metrics["logps/chosen"] -= share * surprisals[chosen];
    metrics["logps/rejected"] -= share * surprisals[rejected];
  }
  return mean;
}

}  // namespace longtune
