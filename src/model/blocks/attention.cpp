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
      query_(setting.table, to_heads("self_attn.q_proj", spec.query_width())),
      key_(setting.table, to_heads("self_attn.k_proj", spec.key_width())),
      value_(setting.table, to_heads("self_attn.v_proj", spec.key_width())),
      output_(setting.table,
              {.name = "self_attn.o_proj",
               .outputs = hidden_,
               .inputs = spec.query_width(),
               .bias = spec.output_bias,
               .split = {TensorSplit::columns, spec.query_width() / spec.key_heads}}),
      head_norms_(head_norms_in(setting.table)) {}

Linear::Spec Attention::to_heads(const char* name, int64_t width) const {
  return {.name = name,
          .outputs = width,
          .inputs = hidden_,
          .bias = spec_.query_key_value_bias,
          .split = {TensorSplit::rows, width / spec_.key_heads}};
}

std::optional<Attention::HeadNorms> Attention::head_norms_in(WeightTable& table) const {
  if (!spec_.head_norm_epsilon) return {};
  const auto norm = [&](const char* name) {
    return Norm{table, name, spec_.head_dim, *spec_.head_norm_epsilon, Norm::Over::heads};
  };
  return HeadNorms{.query = norm("self_attn.q_norm.weight"),
                   .key = norm("self_attn.k_norm.weight")};
}

std::vector<Activation> Attention::activations() const {
  std::vector all{queries_, keys_values_, attended_, log_sum_exp_, d_attention_, d_keys_values_};
  if (head_norms_) all.push_back(before_norm_);
  return all;
}

int64_t Attention::multiply_adds(int64_t length) const {
  const int64_t keys_seen =
      std::min(length / 2, spec_.window.value_or(length)) * (bidirectional_ ? 2 : 1);
  return 2 * hidden_ * (spec_.query_width() + spec_.key_width()) +
         2 * keys_seen * spec_.query_width();
}

void Attention::project_in(const LayerTile& tile, const Temporary& x) const {
  const Lease queries = tile.write(queries_);
  const Lease keys_values = tile.write(keys_values_);
  const Lease before_norm = head_norms_ ? tile.write(before_norm_) : Lease{};
  Scratch scratch = tile.scratch();
  const Tensor rotary = rotary_table(tile, scratch);
  const Tensor keys = front(keys_values);
  query_.forward(tile, head_norms_ ? front(before_norm) : Tensor{queries}, x);
  key_.forward(tile, head_norms_ ? back(before_norm) : keys, x);
  value_.forward(tile, back(keys_values), x);

  if (head_norms_ && spec_.rotary) {
    head_norms_->query.forward_and_rotate(tile, queries, front(before_norm), rotary);
    head_norms_->key.forward_and_rotate(tile, keys, back(before_norm), rotary);
  } else if (head_norms_) {
    head_norms_->query.forward(tile, queries, front(before_norm));
    head_norms_->key.forward(tile, keys, back(before_norm));
  } else if (spec_.rotary) {
    tile.kernels().rotate(queries, queries, rotary, Direction::forward);
    tile.kernels().rotate(keys, keys, rotary, Direction::forward);
  }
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
  const auto rotate_back = [&](std::string_view name, Tensor d_rotated) {
    const Tensor d_heads = scratch.take(name, d_rotated.columns());
    if (spec_.rotary) {
      kernels.rotate(d_heads, d_rotated, rotary, Direction::backward);
    } else {
      kernels.convert(d_heads, d_rotated);
    }
    return d_heads;
  };
  const Lease d_keys_values = tile.read(d_keys_values_);
  const Tensor d_queries = rotate_back("attention.d_queries", Lease{tile.read(d_attention_)});
  const Tensor d_keys = rotate_back("attention.d_keys", front(d_keys_values));
  const Tensor d_values = scratch.take("attention.d_values", value_.outputs());
  kernels.convert(d_values, back(d_keys_values));
  if (head_norms_) {
    const Lease before_norm = tile.read(before_norm_);
    head_norms_->query.backward(tile, d_queries, d_queries, front(before_norm), Write::assign);
    head_norms_->key.backward(tile, d_keys, d_keys, back(before_norm), Write::assign);
  }

  query_.backward(tile, d_x, d_queries, x);
  key_.backward(tile, d_x, d_keys, x, Write::add);
  value_.backward(tile, d_x, d_values, x, Write::add);
  tile.all_reduce(d_x);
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
  tile.kernels().rotary_table(table, tile.tokens.positions(), rotary.frequencies, rotary.scale);
  return table;
}

}  // namespace longtune
