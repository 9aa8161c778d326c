#include "model/decoder.h"

#include "model/layer.h"

namespace longtune {
namespace {

// Neighbours with one window and one home do the same work, unless the output of one goes
// elsewhere: to the first resident layer, or from the last layer to the stream.
std::vector<int64_t> layer_kinds(const std::vector<Window>& windows, int64_t resident_layers) {
  const size_t first_resident = windows.size() - static_cast<size_t>(resident_layers);
  std::vector<int64_t> kinds{0};
  for (size_t layer = 1; layer < windows.size(); ++layer) {
    const bool alike = windows[layer] == windows[layer - 1] && layer + 1 < windows.size() &&
                       layer != first_resident && layer + 1 != first_resident;
    kinds.push_back(kinds.back() + (alike ? 0 : 1));
  }
  return kinds;
}

}  // namespace

Decoder::Decoder(ModelWeights& weights, const Precision& precision, const Layout& layout)
    : weights_(weights),
      model_(weights.model()),
      activations_({weights.device(), layout, model_.config.layers()}, model_, precision),
      layer_kinds_(layer_kinds(model_.config.windows, layout.resident_layers)) {
  Device& device = weights.device();
  const std::vector<double>& frequencies = model_.config.rotary.frequencies;
  const int64_t pairs = std::ssize(frequencies);
  rotary_frequencies_ =
      device.arena(Space::device).take(Part::weights, "frequencies", DType::float64, 1, pairs);
  device.upload(rotary_frequencies_, Tensor::on_host(frequencies.data(), DType::float64, 1, pairs));
}

void Decoder::forward(const Pass& pass) {
  if (model_.embeds()) {
    const StageWeights weights =
        weights_.vocabulary().acquire({Architecture::embedding_stage}, Direction::forward);
    pass.each_tile([&](const Tile& tile) {
      const Lease tokens = pass.token_table.read(tile);
      embed({pass, weights, TokenTable{tokens}, pass.layout.tile_tokens},
            activations_.input_of(0).write(tile));
    });
  }
  run_layers(pass, Direction::forward);
}

void Decoder::backward(const Pass& pass) {
  run_layers(pass, Direction::backward);
  if (!model_.embedding.trained) return;
  const StageWeights weights =
      weights_.vocabulary().acquire({Architecture::embedding_stage}, Direction::backward);
  pass.each_tile([&](const Tile& tile) {
    pass.kernels().scatter_add_rows(weights.gradient(model_.embedding), stream().read(tile),
                                    TokenTable{pass.token_table.read(tile)}.learned_ids(),
                                    TokenTable::skipped);
  });
}

// Each share looks up the tokens that it has, and leaves zeros for the rest.
void Decoder::embed(const TileContext& context, Tensor out) const {
  Kernels& kernels = context.kernels();
  const Tensor table = context.weights.value(model_.embedding);
  if (context.pass.groups.tensor.alone())
    return kernels.gather_rows(out, table, context.tokens.ids());
  Scratch scratch = context.scratch();
  const Tensor found = scratch.take("embedding.found", out.columns());
  kernels.gather_rows(found, table, context.tokens.ids());
  kernels.fill(out, 0);
  kernels.scatter_add_rows(out, found, context.tokens.own_rows(), TokenTable::skipped);
  context.sum_shares(out);
}

void Decoder::run_layers(const Pass& pass, Direction direction) {
  const int64_t count = model_.config.layers();
  const bool forward = direction == Direction::forward;
  const auto layer_at = [&](int64_t turn) { return forward ? turn : count - 1 - turn; };
  const auto kind = [&](int64_t turn) { return layer_kinds_[static_cast<size_t>(layer_at(turn))]; };
  pass.device.repeat({0, count}, kind, [&](int64_t turn) {
    pass.between_layers();
    Stage stage{layer_at(turn)};
    if (turn + 1 < count) stage.next = layer_at(turn + 1);
    const StageWeights weights = weights_.layers().acquire(stage, direction);
    const Layer layer{pass, model_, weights, activations_, rotary_frequencies_};
    forward ? layer.forward() : layer.backward();
  });
}

}  // namespace longtune
