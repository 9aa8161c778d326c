#pragma once

#include "model/model_weights.h"

namespace longtune {

enum class Task { next_token, preference, contrast, encoding, generation };

// What is computed, and how. With a layout, this fixes all memory.
struct Job {
  const Architecture& model;
  Precision precision;
  OptimizerKind optimizer = OptimizerKind::adamw;
  uint64_t seed = 0;
  int64_t step_tokens = 0;  // the most that any step holds
  int host_threads = 1;     // for sampling, and for an optimizer on the host
  Task task = Task::next_token;
  int64_t step_samples = 0;  // the most in a step; in generation, on each copy of the model
  int64_t new_tokens = 0;    // of a typical answer, for estimates

  bool learns() const { return task != Task::encoding && task != Task::generation; }
  // So many samples in a row of the step are best kept in one row, as their loss needs no other.
  int64_t coupled_samples() const { return task == Task::preference ? 2 : 1; }
  // In generation nothing is trained, and each copy of the model has all its weights.
  ModelWeights::Spec weights_under(Layout layout) const {
    const bool generates = task == Task::generation;
    if (generates) {
      layout.keep = Keep::nothing;
      layout.homes = {.weights = layout.homes.weights};
    }
    return {.model = model, .precision = precision, .layout = layout, .sharded = !generates};
  }
};

}  // namespace longtune
