#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace longtune {

double Schedule::rate_at(int64_t step) const {
  constexpr double polynomial_end_rate = 1e-7;
  constexpr double timescale_without_warmup = 10000;
  const auto done = static_cast<double>(step - 1);
  const auto warmup = static_cast<double>(warmup_steps);
  if (decay != Decay::constant && done < warmup) return peak_rate * done / warmup;

  const double progress = (done - warmup) / std::max(static_cast<double>(steps) - warmup, 1.0);
  switch (decay) {
    case Decay::linear:
      return peak_rate * (1 - progress);
    case Decay::cosine:
      return peak_rate * (1 + std::cos(std::numbers::pi * progress)) / 2;
    case Decay::polynomial:
      return std::lerp(peak_rate, std::min(polynomial_end_rate, peak_rate), progress);
    case Decay::inverse_sqrt:
      return peak_rate /
             std::sqrt(1 + (done - warmup) / (warmup > 0 ? warmup : timescale_without_warmup));
    case Decay::by_epoch:
      return peak_rate * std::pow(factor, (step - 1) / steps_per_epoch);
    case Decay::constant:
    case Decay::constant_with_warmup:
      break;
  }
  return peak_rate;
}

}  // namespace longtune
