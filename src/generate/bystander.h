#pragma once

#include "model/model_weights.h"

namespace longtune {

// Where the weights are sharded, a stage's are gathered by all ranks that hold its shards. This
// takes a rank's part in the gathers of stages that it does not compute, in the order of a step.
class Bystander {
 public:
  explicit Bystander(ModelWeights& weights) : weights_(weights) {}

  void pass_embedding() const;
  void pass_layers(Span layers) const;
  void pass_head() const;

 private:
  ModelWeights& weights_;
};

}  // namespace longtune
