#pragma once

#include "model/model_weights.h"

namespace longtune {

// Runs a model on one device: from token ids to the last layer's output, and back. It owns the
// activations and borrows the weights. What follows that output belongs to an objective.
class Decoder {
 public:
  Decoder(ModelWeights& weights, const Precision& precision, const Layout& layout);

  const Architecture& model() const { return model_; }
  ModelWeights& weights() const { return weights_; }

  // Leaves the last layer's output in the stream. A partition without the embedding starts from the
  // stream.
  void forward(const Pass& pass);
  // The same for a step of generation. `caches` has a matrix for each layer.
  void decode(const Pass& pass, std::span<const Feed> feeds, std::span<const Tensor> caches);
  // Takes that output's gradient from the stream, and adds to the weights' gradients.
  void backward(const Pass& pass);
  Tiled stream() { return activations_.stream(); }

 private:
  Layer::InputGradient input_gradient_of(int64_t layer) const;
  void embed(const Pass& pass);
  // Brings each layer's weights to the device in turn, and has `run` work with them.
  void each_layer(const Pass& pass, Direction direction, Unpacking unpacking,
                  const std::function<void(const Layer&, LayerPass)>& run);

  ModelWeights& weights_;
  const Architecture& model_;
  Activations activations_;
  std::vector<RotaryFrequencies> rotaries_;
};

}  // namespace longtune
