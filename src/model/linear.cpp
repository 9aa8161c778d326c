#include "model/linear.h"

#include "core/random.h"

namespace longtune {

Linear::Linear(WeightTable& table, const Spec& spec)
    : matrix_(table.declare({.name = spec.name + ".weight",
                             .shape = {spec.outputs, spec.inputs},
                             .split = spec.split,
                             .is_projection = true})),
      adds_bias_(spec.bias &&
                 (spec.split.axis == TensorSplit::rows || table.tensor_rank().index == 0)) {
  const bool by_rows = spec.split.axis == TensorSplit::rows;
  if (spec.bias) {
    const TensorSplit by_outputs{TensorSplit::columns, spec.split.granule};
    bias_ = table.declare({.name = spec.name + ".bias",
                           .shape = {spec.outputs},
                           .split = by_rows ? by_outputs : TensorSplit{}});
  }
  const std::optional<Lora>& lora = table.lora();
  const int64_t rank = lora ? lora->largest_rank(projection_of(spec.name)) : 0;
  if (rank == 0) return;
  adapter_ = Adapter{.down = table.declare({.name = lora_name(matrix_.name, 'A'),
                                            .shape = {rank, spec.inputs},
                                            .split = by_rows ? TensorSplit{} : spec.split,
                                            .origin = Origin::lora_down}),
                     .up = table.declare({.name = lora_name(matrix_.name, 'B'),
                                          .shape = {spec.outputs, rank},
                                          .split = by_rows ? spec.split : TensorSplit{},
                                          .origin = Origin::lora_up}),
                     .dropout = lora->dropout};
}

// The small terms come first, so that y is rounded only once at its full size.
void Linear::forward(const TileContext& context, Tensor y, Tensor x) const {
  Kernels& kernels = context.kernels();
  if (adapter_) {
    Scratch scratch = context.scratch();
    kernels.gemm(y, project_down(context, scratch, x).value,
                 transposed(context.weights.value(adapter_->up)), Write::assign, scale(context));
  }
  if (adds_bias_) {
    if (!adapter_) kernels.fill(y, 0);
    kernels.add_bias(y, context.weights.value(*bias_));
  }
  kernels.gemm(y, x, transposed(context.weights.value(matrix_)),
               adapter_ || adds_bias_ ? Write::add : Write::assign, 1);
  if (matrix_.split.axis == TensorSplit::columns) context.all_reduce(y);
}

void Linear::backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x,
                      Write write) const {
  Kernels& kernels = context.kernels();
  kernels.gemm(d_x, d_y, context.weights.value(matrix_), write, 1);
  if (matrix_.trained) {
    kernels.gemm(context.weights.gradient(matrix_), transposed(d_y), x, Write::add, 1);
    if (adds_bias_) kernels.add_column_sums(context.weights.gradient(*bias_), d_y);
  }
  if (adapter_) adapter_backward(context, d_x, d_y, x);
}

std::optional<Dropout> Linear::dropout(const TileContext& context) const {
  if (adapter_->dropout == 0 || !context.pass.dropout_key) return {};
  const uint64_t layer =
      derive(*context.pass.dropout_key, static_cast<uint64_t>(context.weights.index()));
  return Dropout{adapter_->dropout, static_cast<uint32_t>(derive(layer, matrix_.name)),
                 static_cast<uint32_t>(matrix_.own_columns.begin)};
}

Linear::LowRank Linear::project_down(const TileContext& context, Scratch& scratch, Tensor x) const {
  LowRank low{x, scratch.take("lora.low_rank", adapter_->down.rows())};
  if (const auto mask = dropout(context)) {
    low.input = scratch.take("lora.dropped", x.columns());
    context.kernels().dropout(low.input, x, context.tokens.samples(), context.tokens.positions(),
                              *mask, Write::assign);
  }
  context.kernels().gemm(low.value, low.input, transposed(context.weights.value(adapter_->down)),
                         Write::assign, 1);
  return low;
}

void Linear::adapter_backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x) const {
  Kernels& kernels = context.kernels();
  const StageWeights& weights = context.weights;
  const Adapter& adapter = *adapter_;
  Scratch scratch = context.scratch();
  const LowRank low = project_down(context, scratch, x);
  const Tensor d_low = scratch.take("lora.d_low_rank", low.value.columns());
  kernels.gemm(weights.gradient(adapter.up), transposed(d_y), low.value, Write::add,
               scale(context));
  kernels.gemm(d_low, d_y, weights.value(adapter.up), Write::assign, scale(context));
  kernels.gemm(weights.gradient(adapter.down), transposed(d_low), low.input, Write::add, 1);

  if (const auto mask = dropout(context)) {
    const Tensor d_dropped = low.input;  // The dropped input is not needed again.
    kernels.gemm(d_dropped, d_low, weights.value(adapter.down), Write::assign, 1);
    kernels.dropout(d_x, d_dropped, context.tokens.samples(), context.tokens.positions(), *mask,
                    Write::add);
  } else {
    kernels.gemm(d_x, d_low, weights.value(adapter.down), Write::add, 1);
  }
}

}  // namespace longtune
