#pragma once

#include <array>

#include "model/activations.h"

namespace longtune {

// An architecture with its memory on one device: from token ids to the last layer's output, and
// back. What follows that output belongs to an objective.
class Decoder {
 public:
  Decoder(Device& device, const Architecture& model, const Precision& precision,
          const Layout& layout, const Group& shards);

  const Architecture& model() const { return model_; }

  // Leaves the last layer's output in the stream. A portion without the embedding starts from the
  // stream.
  void forward(const Pass& pass);
  // Takes that output's gradient from the stream, and adds to the weights' gradients.
  void backward(const Pass& pass);
  Tiled stream() { return activations_.stream.of(0); }

  WeightBank& vocabulary() { return vocabulary_; }
  WeightBank& final_norm() { return final_norm_; }
  std::array<WeightBank*, 3> banks() { return {&vocabulary_, &layers_, &final_norm_}; }

 private:
  void embed(const TileContext& context, Tensor out) const;
  void run_layers(const Pass& pass, Direction direction);

  const Architecture& model_;
  WeightBank vocabulary_;
  WeightBank layers_;
  WeightBank final_norm_;
  Activations activations_;
  Tensor rotary_frequencies_;
  std::vector<int64_t> layer_kinds_;
};

}  // namespace longtune
