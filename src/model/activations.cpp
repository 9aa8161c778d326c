#include "model/activations.h"

namespace longtune {
namespace {

Store::Spec spec_for(Activation::Room room, std::string_view name, Lifetime lifetime, DType dtype,
                     int64_t width) {
  const Layout& layout = room.layout;
  const auto spec = [&](Part part, Home home, int64_t rows) {
    return Store::Spec{name, part, home, dtype, rows, width, layout.tile_tokens};
  };
  if (lifetime == Lifetime::tile) return spec(Part::scratch, Home::device, layout.tile_tokens);
  if (lifetime == Lifetime::layer) {
    return spec(Part::attention, layout.homes.attention, layout.row_tokens);
  }
  return spec(Part::activations, layout.homes.activations, room.layers * layout.row_tokens);
}

// Kept if the layout keeps at least as much as `least` does.
Lifetime kept_from(Activation::Room room, Keep least, Lifetime otherwise) {
  return room.layout.keep <= least ? Lifetime::kept : otherwise;
}

}  // namespace

Activation::Activation(Room room, std::string_view name, Lifetime lifetime, DType dtype,
                       int64_t width)
    : lifetime_(lifetime),
      row_tokens_(room.layout.row_tokens),
      store_(room.device, spec_for(room, name, lifetime, dtype, width)) {}

Tiled Activation::of(int64_t layer) {
  if (lifetime_ == Lifetime::tile) return {store_, std::nullopt};
  return {store_, kept() ? layer * row_tokens_ : 0};
}

Activations::Activations(Activation::Room room, const Architecture& model,
                         const Precision& precision)
    : input(room, "input", Lifetime::kept, precision.narrow, model.config.hidden),
      before_norm(room, "before_norm", kept_from(room, Keep::all, Lifetime::layer),
                  precision.narrow, model.attention.before_norm_width()),
      queries(room, "queries", kept_from(room, Keep::all, Lifetime::layer), precision.narrow,
              model.config.query_width()),
      keys_values(room, "keys_values", kept_from(room, Keep::all, Lifetime::layer),
                  precision.narrow, 2 * model.config.key_width()),
      attended(room, "attended", kept_from(room, Keep::attention, Lifetime::layer),
               precision.narrow, model.config.query_width()),
      log_sum_exp(room, "log_sum_exp", kept_from(room, Keep::attention, Lifetime::layer),
                  precision.wide, model.config.heads),
      middle(room, "middle", kept_from(room, Keep::all, Lifetime::tile), precision.narrow,
             model.config.hidden),
      gate_up(room, "gate_up", kept_from(room, Keep::all, Lifetime::tile), precision.narrow,
              2 * model.config.intermediate),
      stream(room, "stream", Lifetime::layer, precision.narrow, model.config.hidden),
      d_attention(room, "d_attention", Lifetime::layer, precision.narrow,
                  model.config.query_width()),
      d_keys_values(room, "d_keys_values", Lifetime::layer, precision.wide,
                    2 * model.config.key_width()) {}

}  // namespace longtune
