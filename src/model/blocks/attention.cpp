#include "model/blocks/attention.h"

#include "model/blocks/cached_attention.h"

namespace longtune {

namespace {

std::vector<Linear::Projection> projections_to_heads(const AttentionSpec& spec) {
  const auto heads = [&](const char* name, int64_t width) {
    return Linear::Projection{.name = spec.is_fused ? "self_attn.qkv_proj" : name,
                              .outputs = width,
                              .granule = width / spec.key_heads};
  };
  std::vector projections{heads("self_attn.q_proj", (spec.has_gates ? 2 : 1) * spec.query_width())};
  if (spec.sharing == KeySharing::borrows) return projections;
  projections.push_back(heads("self_attn.k_proj", spec.key_width()));
  if (!spec.keys_are_values) projections.push_back(heads("self_attn.v_proj", spec.key_width()));
  return projections;
}

// A tensor-parallel rank's columns, of the queries' or the keys' `width`.
Span own_heads(const AttentionSpec& spec, int64_t width, AxisPlace rank) {
  return Span{0, width}.share(rank.index, rank.count, width / spec.key_heads);
}

// Shared keys last the whole pass. Each kind of layer has its own.
Activation keys_values_of(const AttentionSpec& spec, AxisPlace tensor_rank) {
  const int64_t width = 2 * own_heads(spec, spec.key_width(), tensor_rank).size();
  constexpr Activation::Piece piece = Activation::Piece::key_chunk;
  if (spec.sharing == KeySharing::none)
    return {.name = "keys_values", .width = width, .kept_by = Keep::all, .piece = piece};
  return {.name = spec.window ? "sliding_keys_values" : "full_keys_values",
          .width = width,
          .lifetime = Activation::Lifetime::pass,
          .piece = piece};
}

Activation d_keys_values_of(const AttentionSpec& spec, AxisPlace tensor_rank) {
  const Activation forward = keys_values_of(spec, tensor_rank);
  const char* shared_name = spec.window ? "d_sliding_keys_values" : "d_full_keys_values";
  return {.name = spec.sharing == KeySharing::none ? "d_keys_values" : shared_name,
          .width = forward.width,
          .lifetime = forward.lifetime,
          .piece = forward.piece,
          .is_wide = true,
          .is_for_backward = true};
}

}  // namespace

std::unique_ptr<Mixer> make_block(const AttentionSpec& spec, const BlockSetting& setting) {
  return std::make_unique<Attention>(spec, setting);
}

std::vector<Activation> lasting_activations(const AttentionSpec& spec, AxisPlace tensor_rank) {
  if (spec.sharing != KeySharing::lends) return {};
  return {keys_values_of(spec, tensor_rank), d_keys_values_of(spec, tensor_rank)};
}

Attention::Attention(const AttentionSpec& spec, const BlockSetting& setting)
    : spec_(spec),
      hidden_(setting.hidden),
      bidirectional_(setting.bidirectional),
      query_width_(own_heads(spec, spec.query_width(), setting.table.tensor_rank()).size()),
      to_heads_(setting.table, {.projections = projections_to_heads(spec),
                                .inputs = hidden_,
                                .bias = spec.query_key_value_bias,
                                .split = TensorSplit::rows,
                                .low_rank_name = "heads.low_rank",
                                .repeat = Linear::Repeat::all_tiles_first}),
      output_(setting.table,
              {.projections = {{"self_attn.o_proj", hidden_, spec.query_width() / spec.key_heads}},
               .inputs = spec.query_width(),
               .bias = spec.output_bias,
               .split = TensorSplit::columns,
               .low_rank_name = "output.low_rank",
               .repeat = Linear::Repeat::tile_by_tile}),
      query_norm_(head_norm_in(setting.table, "self_attn.q_norm.weight", spec.query_width())),
      key_norm_(key_norm_in(setting.table)),
      keys_values_(keys_values_of(spec, setting.table.tensor_rank())),
      d_keys_values_(d_keys_values_of(spec, setting.table.tensor_rank())) {
  if (spec.has_gates) gates_.emplace(query_width(), spec.head_dim);
  if (!spec.has_sinks) return;
  sinks_ = setting.table.declare({.name = "self_attn.sinks",
                                  .shape = {spec.heads},
                                  .split = {TensorSplit::columns, spec.heads / spec.key_heads}});
}

std::optional<HeadNorm> Attention::head_norm_in(WeightTable& table, const char* name,
                                                int64_t width) const {
  if (!spec_.head_norms) return {};
  return HeadNorm{table, name, spec_, width, own_heads(spec_, width, table.tensor_rank())};
}

std::optional<HeadNorm> Attention::key_norm_in(WeightTable& table) const {
  if (borrows_keys()) return {};
  return head_norm_in(table, "self_attn.k_norm.weight", spec_.key_width());
}

int64_t Attention::normed_width() const {
  if (!spec_.head_norms) return 0;
  return normalizes_values() || borrows_keys() ? heads_width() : query_width() + key_width();
}

std::vector<Activation> Attention::activations() const {
  std::vector all{before_norm_,      queries_,     keys_values_,   attended_,
                  log_sum_exp_,      d_attention_, d_keys_values_, to_heads_.low_rank(),
                  output_.low_rank()};
  if (gates_) all.push_back(gates_->activation());
  return all;
}

CacheSpec Attention::cache() const {
  CacheSpec cache{.width = keys_values_.width, .window = spec_.window, .shared_name = {}};
  if (spec_.sharing != KeySharing::none) cache.shared_name = keys_values_.name;
  return cache;
}

int64_t Attention::multiply_adds(int64_t length) const {
  const int64_t keys_seen =
      std::min(length / 2, spec_.window.value_or(length)) * (bidirectional_ ? 2 : 1);
  int64_t widths = spec_.query_width();
  for (const Linear::Projection& heads : projections_to_heads(spec_)) widths += heads.outputs;
  return hidden_ * widths + 2 * keys_seen * spec_.query_width();
}

// Queries, and keys with their values, are offloaded and sent separately. Norms and rotation move
// them to their own places.
void Attention::project_in(const LayerTile& tile, const Temporary& x) const {
  Kernels& kernels = tile.kernels();
  Scratch scratch = tile.scratch();
  const Tensor heads = scratch.take("attention.heads", heads_width());
  if (gates_) {
    gates_->project_in(tile, to_heads_, heads, x);
  } else {
    to_heads_.forward(tile, heads, x);
  }
  if (spec_.head_norms && tile.pass.layout.learns())
    kernels.convert(Lease{tile.write(before_norm_)}, heads.slice_columns({0, before_norm_.width}));

  const RotaryTables rotary = rotary_tables(tile, scratch);
  place_heads(tile, Lease{tile.write(queries_)}, queries_in(heads), query_norm_, rotary.queries);
  if (borrows_keys()) return;
  const Lease keys_values = tile.write(keys_values_);
  place_heads(tile, front(keys_values), keys_in(heads), key_norm_, rotary.keys);
  if (normalizes_values()) {
    normalize_values(tile, back(keys_values), values_in(heads), spec_);
  } else {
    kernels.convert(back(keys_values), values_in(heads));
  }
}

void Attention::place_heads(const LayerTile& tile, Tensor out, Tensor in,
                            const std::optional<HeadNorm>& norm, Tensor rotary) const {
  if (norm) return norm->forward_and_rotate(tile, out, in, rotary);
  rotate(tile, out, in, rotary, Direction::forward);
}

void Attention::rotate(const LayerTile& tile, Tensor out, Tensor in, Tensor rotary,
                       Direction direction) const {
  if (rotary.empty()) return tile.kernels().convert(out, in);
  tile.kernels().rotate(out, in, rotary, spec_.head_dim, direction);
}

void Attention::mix_sequence(const LayerPass& layer) const {
  over_the_sequence(layer).forward(layer.pass);
}

void Attention::decode(const LayerPass& layer, const Decoding& decoding) const {
  layer.each_tile([&](const LayerTile& tile) {
    attend_to_cache(tile, Lease{tile.write(attended_)}, Lease{tile.read(queries_)},
                    Lease{tile.read(keys_values_)}, sinks(layer), decoding, spec_);
  });
}

void Attention::project_out(const LayerTile& tile, Tensor y, const Lease& attended) const {
  if (gates_) return gates_->project_out(tile, output_, y, attended);
  output_.forward(tile, y, attended);
}

void Attention::project_out_backward(const LayerTile& tile, const Temporary& d_y,
                                     Tensor attended) const {
  const Lease d_attended = tile.write(d_attention_);
  if (gates_) return gates_->project_out_backward(tile, output_, d_attended, d_y, attended);
  output_.backward(tile, d_attended, d_y, attended);
}

// Shared keys collect their gradients from all their layers, of which the lender comes last.
void Attention::mix_backward(const LayerPass& layer) const {
  RingAttention attention = over_the_sequence(layer);
  if (sinks_) attention.d_sinks = layer.weights.gradient(*sinks_);
  attention.backward(layer.pass, layer[d_attention_], layer[d_keys_values_],
                     spec_.sharing == KeySharing::none ? Write::assign : Write::add);
}

void Attention::project_in_backward(const LayerTile& tile, Tensor d_x, const Temporary& x) const {
  Scratch scratch = tile.scratch();
  const RotaryTables rotary = rotary_tables(tile, scratch);
  const Tensor d_heads = scratch.take("attention.d_heads", heads_width());
  {
    const Lease before_norm = spec_.head_norms ? tile.read(before_norm_) : PendingLease{};
    const Tensor d_queries = queries_in(d_heads);
    rotate(tile, d_queries, Lease{tile.read(d_attention_)}, rotary.queries, Direction::backward);
    if (query_norm_) query_norm_->backward(tile, d_queries, queries_in(before_norm));
    if (!borrows_keys()) keys_values_backward(tile, d_heads, before_norm, rotary.keys);
  }
  if (gates_) {
    gates_->project_in_backward(tile, to_heads_, d_x, d_heads, x);
  } else {
    to_heads_.backward(tile, d_x, d_heads, x);
  }
  if (!d_x.empty()) tile.all_reduce(d_x);
}

void Attention::keys_values_backward(const LayerTile& tile, Tensor d_heads, Tensor before_norm,
                                     Tensor rotary) const {
  const Lease d_keys_values = tile.read(d_keys_values_);
  rotate(tile, keys_in(d_heads), front(d_keys_values), rotary, Direction::backward);
  if (key_norm_) key_norm_->backward(tile, keys_in(d_heads), keys_in(before_norm));
  if (normalizes_values()) {
    normalize_values_backward(tile, values_in(d_heads), back(d_keys_values), values_in(before_norm),
                              spec_, spec_.keys_are_values ? Write::add : Write::assign);
  } else if (spec_.keys_are_values) {
    tile.kernels().add(values_in(d_heads), back(d_keys_values));
  } else {
    tile.kernels().convert(values_in(d_heads), back(d_keys_values));
  }
}

RingAttention Attention::over_the_sequence(const LayerPass& layer) const {
  return {.queries = layer[queries_],
          .keys_values = layer[keys_values_],
          .outputs = layer[attended_],
          .log_sum_exp = layer[log_sum_exp_],
          .head_dim = spec_.head_dim,
          .scale = spec_.scale,
          .soft_cap = spec_.soft_cap,
          .reach = {.window = spec_.window, .bidirectional = bidirectional_},
          .sinks = sinks(layer)};
}

// Only queries grow with their position.
Attention::RotaryTables Attention::rotary_tables(const LayerTile& tile, Scratch& scratch) const {
  if (!spec_.rotary) return {};
  const auto table_for = [&](const RotaryAngles& angles) {
    const Tensor table = scratch.take_wide("rotary", 2 * angles.frequencies.columns());
    tile.kernels().rotary_table(table, tile.tokens.positions(), tile.tokens.lengths(), angles);
    return table;
  };
  RotaryAngles angles = tile.layer.rotaries[*spec_.rotary];
  const Tensor queries = table_for(angles);
  const bool grows = std::exchange(angles.growth, 0) != 0;
  return {.queries = queries, .keys = grows ? table_for(angles) : queries};
}

}  // namespace longtune
