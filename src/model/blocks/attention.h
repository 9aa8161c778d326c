#pragma once

#include "model/blocks/attention_gates.h"
#include "model/blocks/blocks.h"
#include "model/blocks/head_norms.h"
#include "model/linear.h"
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
  CacheSpec cache() const override;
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
  // The cosines and sines of a tile's positions. Empty in a layer that does not rotate.
  struct RotaryTables {
    Tensor queries;
    Tensor keys;
  };

  void mix_sequence(const LayerPass& layer) const override;
  void decode(const LayerPass& layer, const Decoding& decoding) const override;

  bool borrows_keys() const { return spec_.sharing == KeySharing::borrows; }
  bool normalizes_values() const { return spec_.head_norms && spec_.head_norms->normalizes_values; }
  std::optional<HeadNorm> head_norm_in(WeightTable& table, const char* name, int64_t width) const;
  std::optional<HeadNorm> key_norm_in(WeightTable& table) const;
  Tensor sinks(const LayerPass& layer) const {
    return sinks_ ? layer.weights.value(*sinks_) : Tensor{};
  }
  RingAttention over_the_sequence(const LayerPass& layer) const;
  RotaryTables rotary_tables(const LayerTile& tile, Scratch& scratch) const;
  void place_heads(const LayerTile& tile, Tensor out, Tensor in,
                   const std::optional<HeadNorm>& norm, Tensor rotary) const;
  void rotate(const LayerTile& tile, Tensor out, Tensor in, Tensor rotary,
              Direction direction) const;
  void keys_values_backward(const LayerTile& tile, Tensor d_heads, Tensor before_norm,
                            Tensor rotary) const;

  // On this tensor-parallel rank.
  int64_t query_width() const { return query_width_; }
  int64_t heads_width() const { return to_heads_.outputs() - (spec_.has_gates ? query_width_ : 0); }
  int64_t key_width() const { return query_width() / (spec_.heads / spec_.key_heads); }
  // Of (queries | keys | values), or of as many of its parts as the layer has or keeps.
  Tensor queries_in(Tensor heads) const { return heads.slice_columns({0, query_width()}); }
  Tensor keys_in(Tensor heads) const {
    return heads.slice_columns(Span{0, key_width()}.shifted(query_width()));
  }
  Tensor values_in(Tensor heads) const {
    if (spec_.keys_are_values) return keys_in(heads);
    return heads.slice_columns(Span{0, key_width()}.shifted(query_width() + key_width()));
  }
  int64_t normed_width() const;
  // Of (keys | values).
  Tensor front(Tensor pair) const { return pair.slice_columns({0, key_width()}); }
  Tensor back(Tensor pair) const { return pair.slice_columns({key_width(), pair.columns()}); }

  AttentionSpec spec_;
  int64_t hidden_;
  bool bidirectional_;
  int64_t query_width_;
  Linear to_heads_;  // (queries | keys | values)
  Linear output_;
  std::optional<HeadNorm> query_norm_;
  std::optional<HeadNorm> key_norm_;
  std::optional<Weight> sinks_;
  std::optional<AttentionGates> gates_;

  // Those of the heads that have a norm, as they were projected.
  Activation before_norm_{.name = "before_norm",
                          .width = normed_width(),
                          .kept_by = Keep::all,
                          .is_for_backward = true};
  Activation queries_{.name = "queries",
                      .width = query_width(),
                      .kept_by = Keep::all,
                      .piece = Activation::Piece::query_group};
  Activation keys_values_;
  Activation attended_{.name = "attended",
                       .width = query_width(),
                       .kept_by = Keep::attention,
                       .piece = Activation::Piece::query_group};
  Activation log_sum_exp_{.name = "log_sum_exp",
                          .width = query_width() / spec_.head_dim,
                          .kept_by = Keep::attention,
                          .piece = Activation::Piece::query_group,
                          .is_wide = true};
  // The gradient of `attended_`, until `mix_backward` turns it into that of the queries.
  Activation d_attention_{.name = "d_attention",
                          .width = query_width(),
                          .piece = Activation::Piece::query_group,
                          .is_for_backward = true};
  Activation d_keys_values_;
};

}  // namespace longtune
