#pragma once

#include "model/activations.h"
#include "parallel/attention.h"

namespace longtune {

// One layer's work on one row, while its weights are on the device.
class Layer {
 public:
  Layer(const Pass& pass, const Architecture& model, const StageWeights& weights,
        Activations& activations, Tensor rotary_frequencies)
      : pass_(pass),
        model_(model),
        weights_(weights),
        activations_(activations),
        rotary_frequencies_(rotary_frequencies) {}

  void forward() const;
  // Turns the stream's gradient from that of the layer's output into that of its input.
  void backward() const;

 private:
  // Calls `body(work, tile)` for each tile.
  template <typename Body>
  void each_tile(Body body) const;

  Tiled own(Activation& activation) const { return activation.of(weights_.stage); }
  Tiled input() const { return activations_.input_of(weights_.stage); }
  Tiled output() const;
  RingAttention attention() const;
  Tensor rotary_table(const TileContext& context, Scratch& scratch) const;

  void project() const;
  void attend() const;
  void project_up(const TileContext& context, const Tile& tile, Tensor middle, Tensor gate_up,
                  Tensor attended) const;
  void project_backward() const;

  const Pass& pass_;
  const Architecture& model_;
  const StageWeights& weights_;
  Activations& activations_;
  Tensor rotary_frequencies_;
};

}  // namespace longtune
