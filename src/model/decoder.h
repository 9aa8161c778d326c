#pragma once

#include "model/activations.h"
#include "model/model_weights.h"

namespace longtune {

// Runs a model on one device: from token ids to the last layer's output, and back. It owns the
// activations and borrows the weights. What follows that output belongs to an objective.
class Decoder {
 public:
  Decoder(ModelWeights& weights, const Precision& precision, const Layout& layout);

  const Architecture& model() const { return model_; }
  ModelWeights& weights() const { return weights_; }

  // Leaves the last layer's output in the stream. A portion without the embedding starts from the
  // stream.
  void forward(const Pass& pass);
  // Takes that output's gradient from the stream, and adds to the weights' gradients.
  void backward(const Pass& pass);
  Tiled stream() { return activations_.stream.of(0); }

 private:
  void embed(const TileContext& context, Tensor out) const;
  void run_layers(const Pass& pass, Direction direction);

  ModelWeights& weights_;
  const Architecture& model_;
  Activations activations_;
  Tensor rotary_frequencies_;
  std::vector<int64_t> layer_kinds_;
};

}  // namespace longtune
