#include "model/layer.h"

#include <cmath>

namespace longtune {

template <typename Body>
void Layer::each_tile(Body body) const {
  pass_.each_tile([&](const Tile& tile) {
    const Lease tokens = pass_.token_table.read(tile);
    body(TileContext{pass_, weights_, TokenTable{tokens}, pass_.layout.tile_tokens}, tile);
  });
}

void Layer::forward() const {
  project();
  attend();
  each_tile([&](const TileContext& context, const Tile& tile) {
    const Lease middle = own(activations_.middle).write(tile);
    const Lease gate_up = own(activations_.gate_up).write(tile);
    project_up(context, tile, middle, gate_up, own(activations_.attended).read(tile));
    model_.mlp.narrow(context, output().write(tile), gate_up, middle);
  });
}

void Layer::backward() const {
  if (!activations_.queries.kept()) project();
  if (!activations_.attended.kept()) attend();
  each_tile([&](const TileContext& context, const Tile& tile) {
    const Lease attended = own(activations_.attended).read(tile);
    const Lease middle = own(activations_.middle).read(tile);
    const Lease gate_up = own(activations_.gate_up).read(tile);
    if (!activations_.gate_up.kept()) project_up(context, tile, middle, gate_up, attended);

    const Lease gradient = own(activations_.stream).update(tile);
    model_.mlp.backward(context, gradient, gate_up, middle);
    model_.attention.output().backward(context, own(activations_.d_attention).write(tile), gradient,
                                       attended);
  });
  attention().backward(pass_, own(activations_.d_attention), own(activations_.d_keys_values));
  project_backward();
}

void Layer::project() const {
  each_tile([&](const TileContext& context, const Tile& tile) {
    Scratch scratch = context.scratch();
    model_.attention.project(
        context, {own(activations_.queries).write(tile), own(activations_.keys_values).write(tile)},
        own(activations_.before_norm).write(tile), input().read(tile),
        rotary_table(context, scratch));
  });
}

void Layer::attend() const {
  if (!pass_.cached_attention) return attention().forward(pass_);
  pass_.each_tile([&](const Tile& tile) {
    pass_.cached_attention(weights_.stage, own(activations_.attended).write(tile),
                           own(activations_.queries).read(tile),
                           own(activations_.keys_values).read(tile));
  });
}

void Layer::project_backward() const {
  each_tile([&](const TileContext& context, const Tile& tile) {
    Scratch scratch = context.scratch();
    model_.attention.project_backward(
        context, own(activations_.stream).update(tile),
        {own(activations_.d_attention).read(tile), own(activations_.d_keys_values).read(tile)},
        own(activations_.before_norm).read(tile), input().read(tile),
        rotary_table(context, scratch));
  });
}

void Layer::project_up(const TileContext& context, const Tile& tile, Tensor middle, Tensor gate_up,
                       Tensor attended) const {
  model_.attention.output().forward(context, middle, attended);
  model_.mlp.project_up(context, gate_up, middle, input().read(tile));
}

Tiled Layer::output() const {
  const int64_t next = weights_.stage + 1;
  return next < model_.config.layers() ? activations_.input_of(next) : own(activations_.stream);
}

RingAttention Layer::attention() const {
  const ModelConfig& config = model_.config;
  const Reach reach{config.windows[static_cast<size_t>(weights_.stage)], config.bidirectional};
  return {own(activations_.queries),
          own(activations_.keys_values),
          own(activations_.attended),
          own(activations_.log_sum_exp),
          config.head_dim,
          1 / std::sqrt(static_cast<double>(config.head_dim)),
          reach};
}

Tensor Layer::rotary_table(const TileContext& context, Scratch& scratch) const {
  const Tensor table = scratch.take_wide("rotary", model_.config.head_dim);
  context.kernels().rotary_table(table, context.tokens.positions(), rotary_frequencies_,
                                 model_.config.rotary.scale);
  return table;
}

}  // namespace longtune
