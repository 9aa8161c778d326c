#include "model/activations.h"

#include <numeric>

#include "batch/zigzag.h"

namespace longtune {
namespace {

int64_t rows_in_a_piece(const Activation& activation, const Layout& layout) {
  if (activation.rows == Tiled::Rows::tiles) return 1;
  if (activation.piece == Activation::Piece::query_group)
    return std::max(layout.tile_tokens, layout.group_tokens());
  if (activation.piece == Activation::Piece::key_chunk)
    return std::max(layout.tile_tokens, layout.key_chunk_tokens());
  return layout.tile_tokens;
}

}  // namespace

Activations::Activations(const Room& room, const Declared& declared)
    : layout_(room.layout),
      layers_(std::ssize(declared.by_layers)),
      first_layer_(declared.first_layer),
      input_{.name = "input", .width = declared.hidden, .kept_by = Keep::input},
      stream_{.name = "stream", .width = declared.hidden} {
  declare(stream_, 0);
  for (const Activation& activation : declared.outside_layers) declare(activation, 0);
  for (int64_t layer = 0; layer < layers_; ++layer) {
    if (keeps(input_)) declare(input_, layer);
    for (const Activation& activation : declared.by_layers[layer]) declare(activation, layer);
  }
  for (auto& [name, memory] : memories_) {
    std::exclusive_scan(memory.widths.begin(), memory.widths.end(),
                        std::back_inserter(memory.widths_before), int64_t{0});
    memory.store.emplace(room.device, store_spec(memory, room.precision));
  }
}

int64_t Activations::rows_in(const Activation& activation) const {
  if (activation.rows == Tiled::Rows::tokens) return layout_.held_tokens();
  return Zigzag{layout_.sequence_tokens, layout_}.rounds().size();
}

void Activations::declare(const Activation& activation, int64_t layer) {
  if (activation.width == 0 || (activation.is_for_backward && !layout_.learns())) return;
  if (activation.is_for_ring && layout_.mesh.context == 1) return;
  Memory& memory = memories_[activation.name];
  memory.piece_values =
      std::max(memory.piece_values, rows_in_a_piece(activation, layout_) * activation.width);
  if (activation.width > memory.widest.width) memory.widest = activation;
  memory.widths.resize(static_cast<size_t>(layers_));
  memory.widths[layer] = activation.width;
}

Store::Spec Activations::store_spec(const Memory& memory, const Precision& precision) const {
  const Activation& widest = memory.widest;
  Store::Spec spec{.name = widest.name,
                   .dtype = widest.is_wide ? precision.wide : precision.narrow,
                   .columns = 1,
                   .piece_rows = memory.piece_values};
  const auto values_in_last = [&](int64_t layers) {
    return rows_in(widest) * std::reduce(memory.widths.end() - layers, memory.widths.end());
  };
  if (keeps(widest)) {
    spec.part = Part::activations;
    spec.home = layout_.homes.activations;
    spec.rows = values_in_last(layers_);
    spec.resident_rows = values_in_last(layout_.resident_layers);
  } else if (widest.copies) {
    spec.part = Part::activations;
    spec.home = layout_.homes.activations;
    spec.rows = rows_in(widest) * widest.width * *widest.copies;
  } else if (widest.lifetime != Activation::Lifetime::tile) {
    spec.part = Part::attention;
    spec.home = layout_.homes.attention;
    spec.rows = rows_in(widest) * widest.width;
  } else {
    spec.part = Part::scratch;
    spec.home = Home::device;
    spec.rows = spec.piece_rows;
  }
  return spec;
}

Tiled Activations::of(const Activation& activation, int64_t layer) {
  if (activation.copies) return copy_of(activation, first_layer_ + layer);
  Memory& memory = memories_.at(activation.name);
  std::optional<int64_t> first_row;
  if (keeps(activation)) {
    first_row = rows_in(activation) * memory.widths_before[layer];
  } else if (activation.lifetime != Activation::Lifetime::tile) {
    first_row = 0;
  }
  return {*memory.store, first_row, activation.width, activation.rows};
}

Tiled Activations::copy_of(const Activation& activation, int64_t layer) {
  return {*memories_.at(activation.name).store, rows_in(activation) * activation.width * layer,
          activation.width};
}

std::vector<Tiled> Activations::lasting(Direction direction) {
  std::vector<Tiled> matrices;
  for (const auto& [name, memory] : memories_) {
    const Activation& activation = memory.widest;
    if (activation.lifetime != Activation::Lifetime::pass) continue;
    if (activation.is_for_backward != (direction == Direction::backward)) continue;
    for (int64_t copy = 0; copy < activation.copies.value_or(1); ++copy)
      matrices.push_back(copy_of(activation, copy));
  }
  return matrices;
}

Tiled Activations::input_of(int64_t layer) {
  return keeps(input_) && layer < layers_ ? of(input_, layer) : stream();
}

}  // namespace longtune
