#include "model/activations.h"

namespace longtune {
namespace {

Store::Spec spec_for(Activation::Room room, const Activation::Spec& value) {
  const Layout& layout = room.layout;
  const int64_t piece = std::max(value.piece_tokens, layout.tile_tokens);
  const auto spec = [&](Part part, Home home, int64_t rows) {
    return Store::Spec{value.name, part, home, value.dtype, rows, value.width, piece};
  };
  if (value.lifetime == Lifetime::tile) return spec(Part::scratch, Home::device, piece);
  if (value.lifetime == Lifetime::layer) {
    return spec(Part::attention, layout.homes.attention, layout.held_tokens());
  }
  Store::Spec kept =
      spec(Part::activations, layout.homes.activations, room.layers * layout.held_tokens());
  kept.resident_rows = layout.resident_layers * layout.held_tokens();
  return kept;
}

// Kept if the layout keeps at least as much as `least` does.
Lifetime kept_from(Activation::Room room, Keep least, Lifetime otherwise) {
  return room.layout.keep <= least ? Lifetime::kept : otherwise;
}

int64_t for_backward(Activation::Room room, int64_t width) {
  return room.layout.learns() ? width : 0;
}

}  // namespace

Activation::Activation(Room room, const Spec& spec)
    : lifetime_(spec.lifetime),
      held_tokens_(room.layout.held_tokens()),
      store_(room.device, spec_for(room, spec)) {}

Tiled Activation::of(int64_t layer) {
  if (lifetime_ == Lifetime::tile) return {store_, std::nullopt};
  return {store_, kept() ? layer * held_tokens_ : 0};
}

Activations::Activations(Activation::Room room, const Architecture& model,
                         const Precision& precision)
    : input(room,
            {"input", Lifetime::kept, precision.narrow, for_backward(room, model.config.hidden)}),
      before_norm(room, {"before_norm", kept_from(room, Keep::all, Lifetime::layer),
                         precision.narrow, model.attention.before_norm_width()}),
      queries(room, {"queries", kept_from(room, Keep::all, Lifetime::layer), precision.narrow,
                     model.attention.query_width(), room.layout.group_tokens()}),
      keys_values(room,
                  {"keys_values", kept_from(room, Keep::all, Lifetime::layer), precision.narrow,
                   2 * model.attention.key_width(), room.layout.hand_tokens()}),
      attended(room, {"attended", kept_from(room, Keep::attention, Lifetime::layer),
                      precision.narrow, model.attention.query_width(), room.layout.group_tokens()}),
      log_sum_exp(room, {"log_sum_exp", kept_from(room, Keep::attention, Lifetime::layer),
                         precision.wide, model.attention.query_width() / model.config.head_dim,
                         room.layout.group_tokens()}),
      middle(room, {"middle", kept_from(room, Keep::all, Lifetime::tile), precision.narrow,
                    model.config.hidden}),
      gate_up(room, {"gate_up", kept_from(room, Keep::all, Lifetime::tile), precision.narrow,
                     2 * model.mlp.width()}),
      stream(room, {"stream", Lifetime::layer, precision.narrow, model.config.hidden}),
      d_attention(room,
                  {"d_attention", Lifetime::layer, precision.narrow,
                   for_backward(room, model.attention.query_width()), room.layout.group_tokens()}),
      d_keys_values(
          room, {"d_keys_values", Lifetime::layer, precision.wide,
                 for_backward(room, 2 * model.attention.key_width()), room.layout.hand_tokens()}) {}

}  // namespace longtune
