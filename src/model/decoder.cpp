#include "model/decoder.h"

namespace longtune {
namespace {

std::vector<std::span<const Activation>> activations_of_each_layer(const Architecture& model) {
  std::vector<std::span<const Activation>> declared(model.config.layers.size());
  for (int64_t layer = 0; layer < model.config.layer_count(); ++layer)
    declared[layer] = model.layer(layer).activations();
  return declared;
}

RotaryFrequencies uploaded(Device& device, const Rotary& rotary) {
  const int64_t pairs = std::ssize(rotary.frequencies);
  const Tensor frequencies =
      device.arena(Space::device).take(Part::weights, "frequencies", DType::float64, 1, pairs);
  device.upload(frequencies, Tensor::on_host(rotary.frequencies.data(), DType::float64, 1, pairs));
  return {.frequencies = frequencies, .scale = rotary.scale};
}

}  // namespace

Decoder::Decoder(ModelWeights& weights, const Precision& precision, const Layout& layout)
    : weights_(weights),
      model_(weights.model()),
      activations_({.device = weights.device(), .layout = layout, .precision = precision},
                   model_.config.hidden, activations_of_each_layer(model_)) {
  for (const Rotary& rotary : model_.config.rotaries)
    rotaries_.push_back(uploaded(weights.device(), rotary));
}

void Decoder::forward(const Pass& pass) {
  embed(pass);
  each_layer(pass, Direction::forward, Unpacking::all,
             [](const Layer& layer, LayerPass own) { layer.forward(own); });
}

void Decoder::decode(const Pass& pass, std::span<const Feed> feeds,
                     std::span<const Tensor> caches) {
  embed(pass);
  int64_t tokens = 0;
  for (const Feed& feed : feeds) tokens += feed.positions.size();
  const bool are_few = tokens <= pass.device.backend().traits().quantized_gemm_tokens;
  const Unpacking unpacking = are_few ? Unpacking::none : Unpacking::all;
  each_layer(pass, Direction::forward, unpacking, [&](const Layer& layer, LayerPass own) {
    own.decoding = {.feeds = feeds, .cache = caches[own.weights.index()]};
    layer.forward(own);
  });
}

void Decoder::backward(const Pass& pass) {
  each_layer(pass, Direction::backward, Unpacking::all, [&](const Layer& layer, LayerPass own) {
    layer.backward(own, input_gradient_of(own.weights.index()));
  });
  if (!model_.embedding().weights().learns()) return;
  const StageWeights weights =
      weights_.vocabulary().acquire({Architecture::embedding_stage}, Direction::backward);
  each_tile(pass, weights, [&](const TileContext& context, const Tile& tile) {
    model_.embedding().backward(context, Lease{stream().read(tile)});
  });
}

// The gradient of a layer's first norm comes with that of its input.
Layer::InputGradient Decoder::input_gradient_of(int64_t layer) const {
  const auto is_copy = [](const Weight& weight) { return weight.origin == Origin::whole_copy; };
  const bool is_needed = layer > 0 || model_.embedding().weights().learns() ||
                         std::ranges::any_of(model_.layer_stages()[layer].weights(), is_copy);
  return is_needed ? Layer::InputGradient::needed : Layer::InputGradient::skipped;
}

void Decoder::embed(const Pass& pass) {
  if (!model_.embeds()) return;
  const StageWeights weights =
      weights_.vocabulary().acquire({Architecture::embedding_stage}, Direction::forward);
  each_tile(pass, weights, [&](const TileContext& context, const Tile& tile) {
    model_.embedding().forward(context, Lease{activations_.input_of(0).write(tile)});
  });
}

void Decoder::each_layer(const Pass& pass, Direction direction, Unpacking unpacking,
                         const std::function<void(const Layer&, LayerPass)>& run) {
  WeightBank& bank = weights_.layers();
  const int64_t count = model_.config.layer_count();
  const auto layer_at = [&](int64_t turn) {
    return direction == Direction::forward ? turn : count - 1 - turn;
  };
  // Equal layers do the same work if their outputs have the same home too. The last layer writes to
  // the stream, and any other to the input of the next.
  const auto kind = [&](int64_t turn) {
    const int64_t layer = layer_at(turn);
    const bool skips = direction == Direction::backward &&
                       input_gradient_of(layer) == Layer::InputGradient::skipped;
    return std::tuple{bank.kind_of(layer), layer + 1 == count, bank.is_resident(layer + 1), skips};
  };
  pass.device.repeat_scattered({0, count}, kind, [&](int64_t turn) {
    pass.between_layers();
    Stage stage{layer_at(turn)};
    if (turn + 1 < count) stage.next = layer_at(turn + 1);
    const StageWeights weights = bank.acquire(stage, direction, unpacking);
    run(model_.layer(stage.index),
        {.pass = pass, .weights = weights, .activations = activations_, .rotaries = rotaries_});
  });
}

}  // namespace longtune
