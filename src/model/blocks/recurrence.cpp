#include "model/blocks/recurrence.h"

#include <cmath>

namespace longtune {
namespace {

// A key head stays with the value heads that read it.
DeltaHeads own_part_of(DeltaHeads heads, AxisPlace rank) {
  const int64_t own = Span{0, heads.key_heads}.share(rank.index, rank.count).size();
  heads.value_heads = heads.value_heads / heads.key_heads * own;
  heads.key_heads = own;
  return heads;
}

Recurrence::Columns columns_for(const DeltaHeads& heads) {
  Span last;
  const auto next = [&](int64_t width) { return last = Span{0, width}.shifted(last.end); };
  return {.queries = next(heads.key_width()),
          .keys = next(heads.key_width()),
          .values = next(heads.value_width()),
          .strengths = next(heads.value_heads),
          .decays = next(heads.value_heads)};
}

WeightStack declare_filters(WeightTable& table, const DeltaNetSpec& spec) {
  const Recurrence::Columns all = columns_for(spec.heads);
  std::vector<WeightSpec> sections;
  for (const Span section : {all.queries, all.keys, all.values}) {
    sections.push_back({.name = "linear_attn.conv1d.weight",
                        .shape = {all.values.end, 1, spec.taps},
                        .split = {TensorSplit::rows, section.size() / spec.heads.key_heads},
                        .section = section});
  }
  return table.declare_stack(sections);
}

Weight declare_for_heads(WeightTable& table, const char* name, const DeltaHeads& heads) {
  return table.declare({.name = name,
                        .shape = {heads.value_heads},
                        .split = {TensorSplit::columns, heads.value_heads / heads.key_heads}});
}

// It is kept wherever the outputs are, since it spares the same work.
Activation at_tile_edges(std::string_view name, int64_t values, bool is_for_ring = false) {
  return {.name = name,
          .width = values,
          .kept_by = Keep::attention,
          .rows = Tiled::Rows::tiles,
          .is_wide = true,
          .is_for_backward = true,
          .is_for_ring = is_for_ring};
}

// y = length * x / sqrt(sum(x^2) + 1e-6) for each head, which is an RMS norm with a constant
// weight.
class LengthNorm {
 public:
  static LengthNorm of_keys(const TileContext& context, const DeltaHeads& heads) {
    return {context, heads.key_dim, 1};
  }
  static LengthNorm of_queries(const TileContext& context, const DeltaHeads& heads) {
    return {context, heads.key_dim, 1 / std::sqrt(heads.key_dim)};
  }

  void forward(Tensor y, Tensor x) const { kernels_.rms_norm(y, x, weight_, rule_); }
  // Turns the gradient of y into that of x.
  void backward(Tensor gradient, Tensor x) const {
    kernels_.rms_norm_backward(gradient, {}, gradient, x, weight_, rule_, Write::assign);
  }

 private:
  LengthNorm(const TileContext& context, int64_t head_dim, double length)
      : kernels_(context.kernels()),
        one_row_(context.pass, 1, 1),
        weight_(one_row_.take_wide("delta.length", head_dim)),
        rule_{.epsilon = 1e-6 / static_cast<double>(head_dim)} {
    kernels_.fill(weight_, length / std::sqrt(head_dim));
  }

  Kernels& kernels_;
  Scratch one_row_;
  Tensor weight_;
  Normalization rule_;
};

DeltaInputs with_only(Span rows, DeltaInputs in) {
  for (Tensor* matrix : {&in.queries, &in.keys, &in.values, &in.rates, &in.positions})
    *matrix = matrix->slice(rows);
  return in;
}

}  // namespace

Recurrence::Recurrence(WeightTable& table, const DeltaNetSpec& spec)
    : heads_(own_part_of(spec.heads, table.tensor_rank())),
      taps_(spec.taps),
      columns_(columns_for(heads_)),
      filters_(declare_filters(table, spec)),
      log_scale_(declare_for_heads(table, "linear_attn.A_log", spec.heads)),
      decay_bias_(declare_for_heads(table, "linear_attn.dt_bias", spec.heads)),
      states_(at_tile_edges("delta.states", heads_.state_values())),
      halos_(at_tile_edges("delta.halos", (taps_ - 1) * channels())),
      maps_(at_tile_edges("delta.maps", heads_.state_rows() * heads_.key_dim,
                          /*is_for_ring=*/true)) {}

Recurrence::Journey::Journey(const Recurrence& recurrence, const Pass& pass, Direction direction)
    : halos(pass, recurrence.taps_ - 1, recurrence.channels()),
      states(pass, recurrence.heads_, direction),
      one_row(pass, 1, 1),
      rule_scratch(recurrence.take_rule_scratch(pass, one_row, direction)) {}

void Recurrence::forward(const LayerPass& layer, Tiled outputs, Tiled inputs) const {
  Journey journey{*this, layer.pass, Direction::forward};
  each_round(layer.pass, Direction::forward, [&](const Round& round) {
    if (round.tile.rows() == 0) {
      journey.halos.reach(round, {});
      return journey.states.listen(round);
    }
    layer.in_tile(round.tile, [&](const LayerTile& tile) {
      const Lease x = inputs.read(round.tile);
      forward_tile(tile, round, journey, Lease{outputs.write(round.tile)}, x);
    });
  });
}

void Recurrence::forward_tile(const LayerTile& tile, const Round& round, Journey& journey,
                              Tensor out, Tensor x) const {
  Kernels& kernels = tile.kernels();
  const auto keep = [&](const Activation& activation, Tensor matrix) {
    if (tile.pass.layout.learns()) kernels.convert(Lease{tile.write(activation)}, matrix.flat());
  };
  const Tensor halo = journey.halos.reach(round, channels_in(x));
  keep(halos_, halo);
  Scratch scratch = tile.scratch();
  const Tensor convolved = scratch.take("delta.convolved", channels());
  kernels.convolve(convolved, convolution(tile, x, halo));
  const DeltaInputs in = rule_inputs(tile, scratch, convolved, x, journey.rule_scratch);

  const Tensor state = journey.states.reach(round, [&](StateMap map) {
    kernels.delta_rule_map(map, in);
    keep(maps_, map.matrix);
  });
  keep(states_, state);
  kernels.delta_rule(out, state, in);
}

void Recurrence::backward(const LayerPass& layer, Tiled inputs, Tiled d_outputs) const {
  Journey journey{*this, layer.pass, Direction::backward};
  each_round(layer.pass, Direction::backward, [&](const Round& round) {
    if (round.tile.rows() == 0) {
      journey.states.listen(round);
      return journey.halos.hand_back(round, {});
    }
    layer.in_tile(round.tile, [&](const LayerTile& tile) {
      const Lease x = inputs.update(round.tile);
      backward_tile(tile, round, journey, x, Lease{d_outputs.read(round.tile)});
    });
  });
}

void Recurrence::backward_tile(const LayerTile& tile, const Round& round, Journey& journey,
                               Tensor x, Tensor d_out) const {
  Kernels& kernels = tile.kernels();
  const StageWeights& weights = tile.weights;
  const Lease halo = tile.read(halos_);
  const ConvolutionInputs to_convolve = convolution(tile, x, as_halo(halo));
  Scratch scratch = tile.scratch();
  const Tensor convolved = scratch.take("delta.convolved", channels());
  kernels.convolve(convolved, to_convolve);
  const DeltaInputs in = rule_inputs(tile, scratch, convolved, x, journey.rule_scratch);

  const Tensor d_state = journey.states.reach(round, [&](StateMap map) {
    kernels.convert(map.matrix.flat(), Lease{tile.read(maps_)});
    kernels.fill(map.offset, 0);
    kernels.delta_state_backward(map.offset, d_out, in);
  });
  const Tensor d_convolved = scratch.take("delta.d_convolved", channels());
  const DeltaTokens gradients{.queries = d_convolved.slice_columns(columns_.queries),
                              .keys = d_convolved.slice_columns(columns_.keys),
                              .values = d_convolved.slice_columns(columns_.values),
                              .rates = scratch.take_wide("delta.d_rates", in.rates.columns())};
  kernels.delta_rule_backward(gradients, d_state, d_out, as_state(Lease{tile.read(states_)}), in);
  LengthNorm::of_queries(tile, heads_)
      .backward(gradients.queries, convolved.slice_columns(columns_.queries));
  LengthNorm::of_keys(tile, heads_)
      .backward(gradients.keys, convolved.slice_columns(columns_.keys));

  const Tensor d_x = scratch.take("delta.d_inputs", inputs());
  const DecayWeights d_decay{.log_scale = weights.gradient(log_scale_),
                             .bias = weights.gradient(decay_bias_)};
  kernels.delta_rates_backward(rates_in(d_x), d_decay, gradients.rates, rates_in(x),
                               decay_weights(weights));
  kernels.convolve_backward(channels_in(d_x), journey.halos.d_halo(),
                            weights.gradients(filters_, taps_), d_convolved, to_convolve);
  journey.halos.hand_back(round, channels_in(d_x));
  kernels.convert(x, d_x);
}

// The feeds of one token share their calls. A prompt goes through the kernels of training.
void Recurrence::decode(const TileContext& context, Tensor out, Tensor x,
                        const Decoding& decoding) const {
  Kernels& kernels = context.kernels();
  const Tensor states = decoding.cache.states.slice_columns({0, states_.width});
  const Tensor halos = decoding.cache.states.slice_columns({states_.width, cached_values()});
  const Span single = decoding.single_tokens();
  const Tensor slots = context.tokens.state_slots().slice(single);
  const auto convolution_of = [&](Span rows, Tensor halo) {
    TileContext some = context;
    some.tokens = context.tokens.slice(rows);
    return convolution(some, x.slice(rows), halo);
  };
  Scratch one_row{context.pass, 1, 1};
  const Tensor rule_scratch = take_rule_scratch(context.pass, one_row, Direction::forward);
  Scratch scratch = context.scratch();

  const Tensor convolved = scratch.take("delta.convolved", channels());
  if (!single.empty())
    kernels.decode_convolution(convolved.slice(single), convolution_of(single, halos), slots);
  decoding.each_prompt([&](const Feed& feed, Span rows) {
    const Tensor halo = as_halo(halos.slice({feed.slot, feed.slot + 1}));
    kernels.convolve(convolved.slice(rows), convolution_of(rows, halo));
    extend_halo(context.pass, halo, channels_in(x).slice(rows));
  });

  const DeltaInputs in = rule_inputs(context, scratch, convolved, x, rule_scratch);
  if (!single.empty())
    kernels.decode_delta_rule(out.slice(single), states, with_only(single, in), slots);
  decoding.each_prompt([&](const Feed& feed, Span rows) {
    kernels.delta_rule(out.slice(rows), as_state(states.slice({feed.slot, feed.slot + 1})),
                       with_only(rows, in));
  });
}

// halo = the last rows of itself followed by x.
void Recurrence::extend_halo(const Pass& pass, Tensor halo, Tensor x) const {
  Kernels& kernels = pass.kernels();
  const Tensor tail = x.last(std::min(x.rows(), halo.rows()));
  Scratch scratch{pass, halo.rows() + tail.rows(), 2 * halo.rows()};
  const Tensor line = scratch.take_wide("delta.line", channels());
  kernels.convert(line.first(halo.rows()), halo);
  kernels.convert(line.last(tail.rows()), tail);
  kernels.convert(halo, line.last(halo.rows()));
}

ConvolutionInputs Recurrence::convolution(const TileContext& context, Tensor x, Tensor halo) const {
  return {.x = channels_in(x),
          .history = halo,
          .weight = context.weights.values(filters_, taps_),
          .positions = context.tokens.positions()};
}

DeltaInputs Recurrence::rule_inputs(const TileContext& context, Scratch& scratch, Tensor convolved,
                                    Tensor x, Tensor rule_scratch) const {
  const DeltaTokens tokens{.queries = scratch.take("delta.queries", heads_.key_width()),
                           .keys = scratch.take("delta.keys", heads_.key_width()),
                           .values = convolved.slice_columns(columns_.values),
                           .rates = scratch.take_wide("delta.rates", 2 * heads_.value_heads)};
  LengthNorm::of_queries(context, heads_)
      .forward(tokens.queries, convolved.slice_columns(columns_.queries));
  LengthNorm::of_keys(context, heads_).forward(tokens.keys, convolved.slice_columns(columns_.keys));
  context.kernels().delta_rates(tokens.rates, rates_in(x), decay_weights(context.weights));
  return {tokens, heads_, context.tokens.positions(), rule_scratch};
}

Tensor Recurrence::take_rule_scratch(const Pass& pass, Scratch& one_row,
                                     Direction direction) const {
  const Traits traits = pass.device.backend().traits();
  return one_row.take_wide("delta.scratch",
                           traits.delta_scratch_values(heads_, pass.layout.tile_tokens, direction));
}

}  // namespace longtune
