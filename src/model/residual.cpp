#include "model/residual.h"

namespace longtune {
namespace {

std::optional<Norm> norm_for(WeightTable& table, const std::optional<NormSpec>& spec,
                             int64_t hidden) {
  if (!spec) return {};
  return Norm{table, std::string{spec->name} + ".weight", hidden, spec->rule.epsilon};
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

AfterBlock::AfterBlock(WeightTable& table, const ResidualSpec& spec, int64_t hidden)
    : norm_(norm_for(table, spec.after, hidden)), scale_(spec.scale) {}

void AfterBlock::operator()(const TileContext& context, Tensor x) const {
  if (norm_) {
    const Temporary normed{context, "normed", x.columns(),
                           [&](Tensor y) { norm_->forward(context, y, x); }};
    context.kernels().scale(x, normed, scale_);
  } else if (scale_ != 1) {
    context.kernels().scale(x, x, scale_);
  }
}

Temporary AfterBlock::backward(const TileContext& context, Tensor d_y,
                               const std::function<void(Tensor)>& recompute) const {
  if (!norm_ && scale_ == 1) return Temporary{d_y};
  return {context, "d_block_output", d_y.columns(), [&](Tensor d_x) {
            context.kernels().scale(d_x, d_y, scale_);
            if (!norm_) return;
            const Temporary x{context, "block_output", d_y.columns(), recompute};
            norm_->backward(context, d_x, d_x, x, Write::assign);
          }};
}

}  // namespace longtune
