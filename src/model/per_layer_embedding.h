#pragma once

#include <optional>

#include "format/model_config.h"
#include "model/linear.h"
#include "model/residual.h"

// Gemma 4's per-layer embeddings. Before the first layer, every token gets a narrow vector p for
// each layer, which that layer mixes into the residual stream. The backward pass replaces each p by
// its gradient.

namespace longtune {

// p = (norm(projection(x) / sqrt(hidden)) + sqrt(width) * table[id]) / sqrt(2), for all layers side
// by side, where x is the token's embedding. Tensor-parallel ranks split the layers.
class PerLayerEmbedding {
 public:
  // Of the whole model.
  PerLayerEmbedding(WeightTable& table, const ModelConfig& model);

  std::vector<Activation> activations() const { return {inputs_, projection_.low_rank()}; }
  TensorParallelLimit tensor_parallel_limit() const { return {layers_, "number of layers"}; }
  bool learns() const { return table_.trained || projection_.learns() || norm_.learns(); }

  void forward(const LayerTile& tile, Tensor x) const;
  // Adds to d_x, unless that is empty.
  void backward(const LayerTile& tile, Tensor d_x, Tensor x) const;

 private:
  Tensor part_for(int64_t layer, Tensor all) const;
  double table_scale(const LayerTile& tile) const;

  int64_t layers_;
  int32_t padding_token_;
  Activation inputs_;  // p
  Weight table_;
  Linear projection_;
  Norm norm_;
};

// The layer's side: x += norm(projection(activation(gate(x)) * p)). Nothing for other models.
std::optional<ResidualFeedForward> per_layer_input_for(const BlockSetting& setting);

}  // namespace longtune
