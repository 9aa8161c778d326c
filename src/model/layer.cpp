#include "model/layer.h"

#include "model/per_layer_embedding.h"

namespace longtune {
namespace {

template <typename Spec>
auto block_for(const Spec& spec, const BlockSetting& setting) {
  return std::visit([&](const auto& kind) { return make_block(kind, setting); }, spec);
}

}  // namespace

Layer::Layer(const LayerSpec& spec, const BlockSetting& setting)
    : before_mixer_(setting.table, spec.around_mixer, setting.hidden),
      mixer_(block_for(spec.mixer, setting)),
      after_mixer_(setting.table, spec.around_mixer, setting.hidden, "mixer_output"),
      feed_forward_(setting, spec.around_feed_forward, {"middle", "feed_forward_output"},
                    [&] { return block_for(spec.feed_forward, setting); }),
      per_layer_input_(per_layer_input_for(setting)),
      activations_(mixer_->activations()) {
  if (spec.has_scalar)
    scalar_ = setting.table.declare({.name = "layer_scalar", .shape = {1}, .is_constant = true});
  const auto declare = [&](const std::vector<Activation>& more) {
    activations_.insert(activations_.end(), more.begin(), more.end());
  };
  declare({after_mixer_.block_output()});
  declare(feed_forward_.activations());
  if (per_layer_input_) declare(per_layer_input_->activations());
}

std::vector<TensorParallelLimit> Layer::tensor_parallel_limits() const {
  std::vector limits{mixer_->tensor_parallel_limit(),
                     feed_forward_.block().tensor_parallel_limit()};
  if (per_layer_input_) limits.push_back(per_layer_input_->block().tensor_parallel_limit());
  return limits;
}

int64_t Layer::multiply_adds(int64_t length) const {
  return mixer_->multiply_adds(length) + feed_forward_.block().multiply_adds() +
         (per_layer_input_ ? per_layer_input_->block().multiply_adds() : 0);
}

//   h = x + after_mixer(mixer(before_mixer(x)))
//   y = h + after_feed_forward(feed_forward(before_feed_forward(h)))
//
// In Gemma 4, y then takes in the layer's own embedding, and is multiplied by a scalar.
void Layer::forward(const LayerPass& pass) const {
  pass.each_tile(
      [&](const LayerTile& tile) { mixer_->project_in(tile, before_mixer_(tile, tile.input())); });
  mixer_->mix(pass);
  pass.each_tile([&](const LayerTile& tile) {
    const Lease h = tile.write(feed_forward_.input());
    project_out(tile, h, tile.read(mixer_->mixed()));
    const Lease inner = tile.write(feed_forward_.inner());
    feed_forward_.project_up(tile, inner, h, tile.input());
    const Lease y = tile.output();
    feed_forward_.project_down(tile, y, inner, h);
    if (per_layer_input_) per_layer_input_->forward(tile, y);
    if (scalar_) multiply_by_scalar(tile, y);
  });
}

// It goes through the same steps in reverse, and first repeats those whose results were not kept.
void Layer::backward(const LayerPass& pass, InputGradient input_gradient) const {
  if (!pass.keeps(mixer_->projected())) {
    pass.each_tile([&](const LayerTile& tile) {
      mixer_->project_in(tile, before_mixer_(tile, tile.input()));
    });
  }
  if (!pass.keeps(mixer_->mixed())) mixer_->mix(pass);

  pass.each_tile([&](const LayerTile& tile) {
    const Lease mixed = tile.read(mixer_->mixed());
    const Lease h = tile.read(feed_forward_.input());
    const Lease inner = tile.read(feed_forward_.inner());
    if (!pass.keeps(feed_forward_.inner())) repeat_after_mixing(tile, inner, h, mixed);
    const Lease gradient = tile.gradient();
    if (scalar_) multiply_by_scalar(tile, gradient);
    if (per_layer_input_) {
      per_layer_input_->backward(tile, gradient, Lease{tile.read(per_layer_input_->inner())},
                                 Lease{tile.read(per_layer_input_->input())});
    }
    feed_forward_.backward(tile, gradient, inner, h);
    mixer_->project_out_backward(tile, after_mixer_.backward(tile, gradient), mixed);
  });
  mixer_->mix_backward(pass);
  pass.each_tile([&](const LayerTile& tile) {
    const Lease x = tile.input();
    if (input_gradient == InputGradient::skipped)
      return mixer_->project_in_backward(tile, {}, before_mixer_(tile, x));
    Scratch scratch = tile.scratch();
    const Tensor d_normed = scratch.take("d_normed", x.columns());
    mixer_->project_in_backward(tile, d_normed, before_mixer_(tile, x));
    before_mixer_.backward(tile, Lease{tile.gradient()}, d_normed, x);
  });
}

void Layer::project_out(const LayerTile& tile, Tensor y, const Lease& mixed) const {
  after_mixer_(tile, y, [&](Tensor out) { mixer_->project_out(tile, out, mixed); });
}

// It stops as early as it can: most layers' backward pass has no use for their last matmul.
void Layer::repeat_after_mixing(const LayerTile& tile, Tensor inner, Tensor h,
                                const Lease& mixed) const {
  project_out(tile, h, mixed);
  feed_forward_.project_up(tile, inner, h, tile.input());
  if (!feed_forward_.backward_needs_output() && !per_layer_input_) return;
  Scratch scratch = tile.scratch();
  const Tensor y = scratch.take("repeated_output", h.columns());
  feed_forward_.project_down(tile, y, inner, h);
  if (per_layer_input_) per_layer_input_->forward(tile, y);
}

// The scalar is on the device, so it is spread to a factor for each row there.
void Layer::multiply_by_scalar(const LayerTile& tile, Tensor stream) const {
  Scratch scratch = tile.scratch();
  const Tensor factors = scratch.take_wide("layer_scalars", 1);
  tile.kernels().fill(factors, 0);
  tile.kernels().add_bias(factors, tile.weights.value(*scalar_));
  tile.kernels().scale_rows(stream, factors);
}

}  // namespace longtune
