#include "model/blocks/attention.h"

#include "model/blocks/cached_attention.h"

namespace longtune {

std::unique_ptr<Mixer> make_block(const AttentionSpec& spec, const BlockSetting& setting) {
  return std::make_unique<Attention>(spec, setting);
}

Attention::Attention(const AttentionSpec& spec, const BlockSetting& setting)
    : spec_(spec),
      hidden_(setting.hidden),
      bidirectional_(setting.bidirectional),
      to_heads_(setting.table, {.projections = {heads_of("self_attn.q_proj", spec.query_width()),
                                                heads_of("self_attn.k_proj", spec.key_width()),
                                                heads_of("self_attn.v_proj", spec.key_width())},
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
      head_norms_(head_norms_in(setting.table)) {}

Linear::Projection Attention::heads_of(const char* name, int64_t width) const {
  return {.name = name, .outputs = width, .granule = width / spec_.key_heads};
}

std::optional<Attention::HeadNorms> Attention::head_norms_in(WeightTable& table) const {
  if (!spec_.head_norms) return {};
  const auto norm = [&](const char* name) {
    return Norm{table, name, spec_.head_dim, spec_.head_norms->rule.epsilon, Norm::Over::heads};
  };
  return HeadNorms{.query = norm("self_attn.q_norm.weight"),
                   .key = norm("self_attn.k_norm.weight")};
}

std::vector<Activation> Attention::activations() const {
  return {before_norm_, queries_,       keys_values_,         attended_,         log_sum_exp_,
          d_attention_, d_keys_values_, to_heads_.low_rank(), output_.low_rank()};
}

int64_t Attention::multiply_adds(int64_t length) const {
  const int64_t keys_seen =
      std::min(length / 2, spec_.window.value_or(length)) * (bidirectional_ ? 2 : 1);
  return 2 * hidden_ * (spec_.query_width() + spec_.key_width()) +
         2 * keys_seen * spec_.query_width();
}

// Queries, and keys with their values, are offloaded and sent separately. Norms and rotation move
// them to their own places.
void Attention::project_in(const LayerTile& tile, const Temporary& x) const {
  Kernels& kernels = tile.kernels();
  Scratch scratch = tile.scratch();
  const Tensor heads = scratch.take("attention.heads", to_heads_.outputs());
  to_heads_.forward(tile, heads, x);
  if (head_norms_ && tile.pass.layout.learns())
    kernels.convert(Lease{tile.write(before_norm_)}, heads.slice_columns({0, before_norm_.width}));

  const Tensor rotary = rotary_table(tile, scratch);
  const auto place = [&](Tensor out, Tensor in, const Norm HeadNorms::*which) {
    if (head_norms_) {
      const Norm& norm = (*head_norms_).*which;
      if (spec_.rotary) return norm.forward_and_rotate(tile, out, in, rotary);
      return norm.forward(tile, out, in);
    }
    if (spec_.rotary) return kernels.rotate(out, in, rotary, spec_.head_dim, Direction::forward);
    kernels.convert(out, in);
  };
  place(Lease{tile.write(queries_)}, queries_in(heads), &HeadNorms::query);
  const Lease keys_values = tile.write(keys_values_);
  place(front(keys_values), keys_in(heads), &HeadNorms::key);
  kernels.convert(back(keys_values), values_in(heads));
}

void Attention::mix_sequence(const LayerPass& layer) const {
  over_the_sequence(layer).forward(layer.pass);
}

void Attention::decode(const LayerPass& layer, const Decoding& decoding) const {
  layer.each_tile([&](const LayerTile& tile) {
    attend_to_cache(tile, Lease{tile.write(attended_)}, Lease{tile.read(queries_)},
                    Lease{tile.read(keys_values_)}, decoding, spec_);
  });
}

void Attention::project_out(const LayerTile& tile, Tensor y, const Lease& attended) const {
  output_.forward(tile, y, attended);
}

void Attention::project_out_backward(const LayerTile& tile, const Temporary& d_y,
                                     Tensor attended) const {
  output_.backward(tile, Lease{tile.write(d_attention_)}, d_y, attended);
}

void Attention::mix_backward(const LayerPass& layer) const {
  over_the_sequence(layer).backward(layer.pass, layer[d_attention_], layer[d_keys_values_]);
}

void Attention::project_in_backward(const LayerTile& tile, Tensor d_x, const Temporary& x) const {
  Kernels& kernels = tile.kernels();
  Scratch scratch = tile.scratch();
  const Tensor rotary = rotary_table(tile, scratch);
  const auto rotate_back = [&](Tensor d_in, Tensor d_rotated) {
    if (spec_.rotary)
      return kernels.rotate(d_in, d_rotated, rotary, spec_.head_dim, Direction::backward);
    kernels.convert(d_in, d_rotated);
  };
  const Tensor d_heads = scratch.take("attention.d_heads", to_heads_.outputs());
  const Tensor d_queries = queries_in(d_heads);
  const Tensor d_keys = keys_in(d_heads);
  const Lease d_keys_values = tile.read(d_keys_values_);
  rotate_back(d_queries, Lease{tile.read(d_attention_)});
  rotate_back(d_keys, front(d_keys_values));
  kernels.convert(values_in(d_heads), back(d_keys_values));
  if (head_norms_) {
    const Lease before_norm = tile.read(before_norm_);
    head_norms_->query.backward(tile, d_queries, d_queries, queries_in(before_norm), Write::assign);
    head_norms_->key.backward(tile, d_keys, d_keys, keys_in(before_norm), Write::assign);
  }

  to_heads_.backward(tile, d_x, d_heads, x);
  if (!d_x.empty()) tile.all_reduce(d_x);
}

RingAttention Attention::over_the_sequence(const LayerPass& layer) const {
  return {.queries = layer[queries_],
          .keys_values = layer[keys_values_],
          .outputs = layer[attended_],
          .log_sum_exp = layer[log_sum_exp_],
          .head_dim = spec_.head_dim,
          .scale = spec_.scale,
          .reach = {.window = spec_.window, .bidirectional = bidirectional_}};
}

Tensor Attention::rotary_table(const LayerTile& tile, Scratch& scratch) const {
  if (!spec_.rotary) return {};
  const RotaryFrequencies& rotary = tile.layer.rotaries[*spec_.rotary];
  const Tensor table = scratch.take_wide("rotary", spec_.head_dim);
  tile.kernels().rotary_table(table, tile.tokens.positions(), {},
                              {rotary.frequencies, rotary.scale});
  return table;
}

}  // namespace longtune
