#pragma once

#include <optional>

#include "generate/generator.h"
#include "train/trainer.h"

namespace longtune {

// One rank's weights, and a trainer and a generator that take turns with them. Runs and rehearsals
// both go through it. Each arena holds, from the bottom up:
//
//   the weights
//   the optimizer's state, until training ends
//   in turns: the gradients and activations, or the key-value cache
class ModelRunner {
 public:
  // The job and its layout decide how the weights are stored. The job must outlive the runner.
  ModelRunner(Device& device, const Job& job, const Layout& layout);

  ModelWeights& weights() { return weights_; }
  Optimizer& optimizer();
  void let_stop(StopCheck may_stop) { may_stop_ = std::move(may_stop); }

  // Ends the generator's turn, if it has one, and its cache with it.
  Trainer& trainer();
  // Ends the current turn, and starts one with an empty cache. The job is the runner's own, one
  // that `can_share_weights` with it, or that of a `GenerationTurn`.
  Generator& start_generating(const Job& job, const Layout& layout);
  // Gives back all memory but the weights'. There are no steps after this.
  void end_training();

 private:
  void end_turn();

  const Job& job_;
  Layout layout_;
  StopCheck may_stop_;
  ModelWeights weights_;
  std::optional<Phase> optimizer_phase_;
  std::optional<Optimizer> optimizer_;
  std::optional<Phase> turn_;
  std::optional<Trainer> trainer_;
  std::optional<Generator> generator_;
};

// Whether training keeps its weights just as generation would load them: the same part of the model
// on each rank, in the same type and in the same home.
bool can_share_weights(const Job& training, const Layout& training_layout, const Job& generation,
                       const Layout& generation_layout);

}  // namespace longtune
