#pragma once

#include "model/blocks/blocks.h"
#include "model/linear.h"
#include "model/norm.h"
#include "parallel/attention.h"

namespace longtune {

// Softmax attention. Tensor-parallel ranks split its heads, and a key-value head stays with the
// query heads that read it.
class Attention final : public Mixer {
 public:
  Attention(const AttentionSpec& spec, const BlockSetting& setting);

  std::vector<Activation> activations() const override;
  const Activation& projected() const override { return queries_; }
  const Activation& mixed() const override { return attended_; }
  int64_t cache_width() const override { return keys_values_.width; }
  TensorParallelLimit tensor_parallel_limit() const override {
    return {spec_.key_heads, "number of key-value heads"};
  }
  int64_t multiply_adds(int64_t length) const override;

  void project_in(const LayerTile& tile, const Temporary& x) const override;
  void project_out(const LayerTile& tile, Tensor y, const Lease& attended) const override;

  void project_out_backward(const LayerTile& tile, const Temporary& d_y,
                            Tensor attended) const override;
  void mix_backward(const LayerPass& layer) const override;
  void project_in_backward(const LayerTile& tile, Tensor d_x, const Temporary& x) const override;

 private:
  struct HeadNorms {
    Norm query;
    Norm key;
  };

  void mix_sequence(const LayerPass& layer) const override;
  void decode(const LayerPass& layer, const Decoding& decoding) const override;

  Linear::Spec to_heads(const char* name, int64_t width) const;
  std::optional<HeadNorms> head_norms_in(WeightTable& table) const;
  RingAttention over_the_sequence(const LayerPass& layer) const;
  // The cosines and sines of the tile's positions. Empty in a layer that does not rotate.
  Tensor rotary_table(const LayerTile& tile, Scratch& scratch) const;

  // Of (keys | values) or (queries | keys), the first part and the second.
  Tensor front(Tensor pair) const {
    return pair.slice_columns({0, pair.columns() - key_.outputs()});
  }
  Tensor back(Tensor pair) const {
    return pair.slice_columns({pair.columns() - key_.outputs(), pair.columns()});
  }

  AttentionSpec spec_;
  int64_t hidden_;
  bool bidirectional_;
  Linear query_;
  Linear key_;
  Linear value_;
  Linear output_;
  std::optional<HeadNorms> head_norms_;

  // (queries | keys) as projected. Only a layer with head norms has it.
  Activation before_norm_{
      .name = "before_norm", .width = query_.outputs() + key_.outputs(), .kept_by = Keep::all};
  Activation queries_{.name = "queries",
                      .width = query_.outputs(),
                      .kept_by = Keep::all,
                      .piece = Activation::Piece::query_group};
  Activation keys_values_{.name = "keys_values",
                          .width = 2 * key_.outputs(),
                          .kept_by = Keep::all,
                          .piece = Activation::Piece::key_chunk};
  Activation attended_{.name = "attended",
                       .width = query_.outputs(),
                       .kept_by = Keep::attention,
                       .piece = Activation::Piece::query_group};
  Activation log_sum_exp_{.name = "log_sum_exp",
                          .width = query_.outputs() / spec_.head_dim,
                          .kept_by = Keep::attention,
                          .piece = Activation::Piece::query_group,
                          .is_wide = true};
  // The gradient of `attended_`, until `mix_backward` turns it into that of the queries.
  Activation d_attention_{.name = "d_attention",
                          .width = query_.outputs(),
                          .piece = Activation::Piece::query_group,
                          .is_gradient = true};
  Activation d_keys_values_{.name = "d_keys_values",
                            .width = 2 * key_.outputs(),
                            .piece = Activation::Piece::key_chunk,
                            .is_wide = true,
                            .is_gradient = true};
};

}  // namespace longtune
