#pragma once

#include <array>
#include <span>

#include "format/token_store.h"
#include "objective/summaries.h"

namespace longtune {

enum class PreferenceLoss { sigmoid, hinge, ipo };
inline constexpr std::array<std::string_view, 3> preference_loss_names{"sigmoid", "hinge", "ipo"};

// DPO's loss over the pairs of a step. Samples come in turn, the chosen and then the rejected, and
// a sample's summary is its answer's surprisal: minus its log-probability.
struct Preference {
  PreferenceLoss kind;
  double beta;
  std::span<const Sample> samples;
  std::span<const double> reference;  // the surprisals under the model that training started from

  // As a SampleLoss. Leaves the rewards in `metrics`, under TRL's names.
  double loss(std::span<double> gradients, std::span<const double> surprisals,
              Metrics& metrics) const;
};

}  // namespace longtune
