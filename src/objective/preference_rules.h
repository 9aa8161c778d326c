#pragma once

#include <string>
#include <vector>

namespace longtune {

// What training on pairs minimises: a weighted sum of the losses of preference_losses.cpp.
struct PreferenceRules {
  std::vector<std::string> losses = {};
  std::vector<double> weights = {};  // 1 each if there are none
  double beta = 0;
  double label_smoothing = 0;
  double discopop_tau = 0;
  double simpo_gamma = 0;
  double cpo_alpha = 0;

  bool needs_reference() const;
  // Whether a loss also trains on the prompt. Each token then has a summary of its own.
  bool needs_prompts() const;
};

}  // namespace longtune
