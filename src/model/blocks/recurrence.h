#pragma once

#include "format/layer_spec.h"
#include "model/layer_pass.h"
#include "parallel/relay.h"

namespace longtune {

// The part of a DeltaNet that looks across tokens, for one tensor-parallel rank's heads:
//
//   (q | k | v | b | a) = x
//   (q | k | v) = silu(convolve(q | k | v))
//   out = delta_rule(q / |q| / sqrt(key_dim), k / |k|, v, rates(b | a))
//
// It goes through the tiles in order. For the backward pass it keeps only what reaches each tile:
// the state, and the convolution's halo. On a ring it also keeps the matrix of each tile's map.
class Recurrence {
 public:
  // Columns of x.
  struct Columns {
    Span queries;
    Span keys;
    Span values;
    Span strengths;
    Span decays;
  };

  Recurrence(WeightTable& table, const DeltaNetSpec& spec);

  const DeltaHeads& heads() const { return heads_; }
  const Columns& columns() const { return columns_; }
  int64_t inputs() const { return columns_.decays.end; }
  std::vector<Activation> activations() const { return {states_, halos_, maps_}; }
  // What generation keeps of a sequence: (the state | the halo).
  int64_t cached_values() const { return states_.width + halos_.width; }

  void forward(const LayerPass& layer, Tiled outputs, Tiled inputs) const;
  // `inputs` become their own gradient.
  void backward(const LayerPass& layer, Tiled inputs, Tiled d_outputs) const;
  void decode(const TileContext& context, Tensor out, Tensor x, const Decoding& decoding) const;

 private:
  // What lasts for one way through the tiles.
  struct Journey {
    Journey(const Recurrence& recurrence, const Pass& pass, Direction direction);

    HaloRelay halos;
    StateRelay states;
    Scratch one_row;
    Tensor rule_scratch;
  };

  void forward_tile(const LayerTile& tile, const Round& round, Journey& journey, Tensor out,
                    Tensor x) const;
  void backward_tile(const LayerTile& tile, const Round& round, Journey& journey, Tensor x,
                     Tensor d_out) const;

  ConvolutionInputs convolution(const TileContext& context, Tensor x, Tensor halo) const;
  // The results are in `scratch`, except for the values, which stay in `convolved`.
  DeltaInputs rule_inputs(const TileContext& context, Scratch& scratch, Tensor convolved, Tensor x,
                          Tensor rule_scratch) const;
  Tensor take_rule_scratch(const Pass& pass, Scratch& one_row, Direction direction) const;
  void extend_halo(const Pass& pass, Tensor halo, Tensor x) const;

  DecayWeights decay_weights(const StageWeights& weights) const {
    return {.log_scale = weights.value(log_scale_), .bias = weights.value(decay_bias_)};
  }
  int64_t channels() const { return columns_.values.end; }
  Tensor channels_in(Tensor x) const { return x.slice_columns({0, channels()}); }
  Tensor rates_in(Tensor x) const { return x.slice_columns({channels(), inputs()}); }
  // From one row.
  Tensor as_state(Tensor row) const { return row.reshaped(heads_.state_rows(), heads_.value_dim); }
  Tensor as_halo(Tensor row) const { return row.reshaped(taps_ - 1, channels()); }

  DeltaHeads heads_;
  int64_t taps_;
  Columns columns_;
  WeightStack filters_;  // of the convolution, in the sections q, k and v
  Weight log_scale_;
  Weight decay_bias_;

  Activation states_;
  Activation halos_;
  Activation maps_;  // their matrices, which the state's gradient goes back through
};

}  // namespace longtune
