#pragma once

#include "model/blocks/blocks.h"
#include "model/residual.h"

namespace longtune {

// One kind of layer: its two blocks, with the norms and the residual stream around them. All layers
// with an equal LayerSpec share one. It holds no values.
class Layer {
 public:
  Layer(const LayerSpec& spec, const BlockSetting& setting);

  const Mixer& mixer() const { return *mixer_; }
  std::span<const Activation> activations() const { return activations_; }
  std::vector<TensorParallelLimit> tensor_parallel_limits() const;
  // As a mixer counts them.
  int64_t multiply_adds(int64_t length) const;

  void forward(const LayerPass& pass) const;
  // Turns the gradient of the layer's output into that of its input. That may be skipped only if
  // the layer's norms are frozen, and the weights' gradients are then the only result.
  enum class InputGradient { needed, skipped };
  void backward(const LayerPass& pass, InputGradient input_gradient) const;

 private:
  void project_out(const LayerTile& tile, Tensor y, const Lease& mixed) const;
  void repeat_after_mixing(const LayerTile& tile, Tensor inner, Tensor h, const Lease& mixed) const;
  void multiply_by_scalar(const LayerTile& tile, Tensor stream) const;

  // They declare their weights in this order.
  BeforeBlock before_mixer_;
  std::unique_ptr<Mixer> mixer_;
  AfterBlock after_mixer_;
  ResidualFeedForward feed_forward_;
  std::optional<ResidualFeedForward> per_layer_input_;
  std::optional<Weight> scalar_;

  std::vector<Activation> activations_;
};

}  // namespace longtune
