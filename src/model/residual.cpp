#include "model/residual.h"

namespace longtune {
namespace {

std::optional<Norm> norm_for(WeightTable& table, const std::optional<NormSpec>& spec,
                             int64_t hidden) {
  if (!spec) return {};
  return Norm{table, std::string{spec->name} + ".weight", hidden, spec->rule};
}

}  // namespace

BeforeBlock::BeforeBlock(WeightTable& table, const ResidualSpec& spec, int64_t hidden)
    : norm_(norm_for(table, spec.before, hidden)) {}

void BeforeBlock::forward(const TileContext& context, Tensor y, Tensor x) const {
  if (norm_) {
    norm_->forward(context, y, x);
  } else {
    context.kernels().convert(y, x);
  }
}

Temporary BeforeBlock::operator()(const TileContext& context, const Lease& x) const {
  return {context, "normed", x.columns(), [&](Tensor y) { forward(context, y, x); }};
}

Temporary BeforeBlock::after_adding(const TileContext& context, Tensor x,
                                    const Lease& residual) const {
  if (!norm_) {
    context.kernels().add(x, residual);
    return Temporary{x};
  }
  return {context, "normed", x.columns(),
          [&](Tensor y) { norm_->add_and_forward(context, y, x, residual); }};
}

void BeforeBlock::backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x) const {
  if (norm_) {
    norm_->backward(context, d_x, d_y, x, Write::add);
  } else {
    context.kernels().add(d_x, d_y);
  }
}

AfterBlock::AfterBlock(WeightTable& table, const ResidualSpec& spec, int64_t hidden,
                       std::string_view output_name)
    : norm_(norm_for(table, spec.after, hidden)),
      scale_(spec.scale),
      block_output_{.name = output_name,
                    .width = norm_ ? hidden : 0,
                    .kept_by = Keep::all,
                    .lifetime = Activation::Lifetime::tile} {}

void AfterBlock::operator()(const LayerTile& tile, Tensor y,
                            const std::function<void(Tensor)>& block) const {
  if (norm_) {
    const Lease x = tile.write(block_output_);
    block(x);
    norm_->forward(tile, y, x);
  } else {
    block(y);
  }
  if (scale_ != 1) tile.kernels().scale(y, y, scale_);
}

Temporary AfterBlock::backward(const LayerTile& tile, Tensor d_y) const {
  if (!norm_ && scale_ == 1) return Temporary{d_y};
  return {tile, "d_block_output", d_y.columns(), [&](Tensor d_x) {
            if (scale_ != 1) tile.kernels().scale(d_x, d_y, scale_);
            if (!norm_) return;
            const Lease x = tile.read(block_output_);
            norm_->backward(tile, d_x, scale_ == 1 ? d_y : d_x, x, Write::assign);
          }};
}

ResidualFeedForward::ResidualFeedForward(const BlockSetting& setting, const ResidualSpec& spec,
                                         Names names,
                                         const std::function<std::unique_ptr<FeedForward>()>& make)
    : before_(setting.table, spec, setting.hidden),
      block_(make()),
      after_(setting.table, spec, setting.hidden, names.block_output),
      input_{.name = names.input,
             .width = setting.hidden,
             .kept_by = Keep::all,
             .lifetime = Activation::Lifetime::tile} {}

std::vector<Activation> ResidualFeedForward::activations() const {
  std::vector<Activation> all = block_->activations();
  all.insert(all.end(), {input_, after_.block_output()});
  return all;
}

void ResidualFeedForward::project_up(const LayerTile& tile, Tensor inner, Tensor h,
                                     const Lease& residual) const {
  block_->project_up(tile, inner, before_.after_adding(tile, h, residual));
}

void ResidualFeedForward::project_down(const LayerTile& tile, Tensor y, Tensor inner,
                                       Tensor h) const {
  after_(tile, y, [&](Tensor out) { block_->project_down(tile, out, inner); });
  tile.kernels().add(y, h);
}

void ResidualFeedForward::forward(const LayerTile& tile, Tensor stream) const {
  const Lease h = tile.write(input_);
  const Lease inner = tile.write(block_->inner());
  tile.kernels().convert(h, stream);
  block_->project_up(tile, inner, before_(tile, h));
  project_down(tile, stream, inner, h);
}

void ResidualFeedForward::backward(const LayerTile& tile, Tensor gradient, Tensor inner,
                                   Tensor h) const {
  const Temporary d_out = after_.backward(tile, gradient);
  Scratch scratch = tile.scratch();
  const Tensor d_normed = scratch.take("d_normed", h.columns());
  const Tensor normed = scratch.take("normed", h.columns());
  if (block_->backward_needs_input()) before_.forward(tile, normed, h);
  block_->backward(tile, d_normed, d_out, inner, normed);
  before_.backward(tile, gradient, d_normed, h);
}

}  // namespace longtune
