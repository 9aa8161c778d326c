#include "model/linear.h"

#include "core/random.h"

namespace longtune {

Linear::Linear(WeightTable& table, const Spec& spec, const std::optional<Lora>& lora)
    : matrix_(table.declare(spec.name + ".weight", {spec.outputs, spec.inputs}, spec.split)),
      adds_bias_(spec.bias && (spec.split.axis == Split::rows || table.share().index == 0)) {
  const bool by_rows = spec.split.axis == Split::rows;
  if (spec.bias) {
    bias_ = table.declare(spec.name + ".bias", {spec.outputs},
                          by_rows ? Split{Split::columns, spec.split.granule} : Split{});
  }
  const int64_t rank = lora ? lora->largest_rank(projection_of(spec.name)) : 0;
  if (rank == 0) return;
  adapter_ = Adapter{table.declare(lora_name(matrix_.name, 'A'), {rank, spec.inputs},
                                   by_rows ? Split{} : spec.split, Origin::lora_down),
                     table.declare(lora_name(matrix_.name, 'B'), {spec.outputs, rank},
                                   by_rows ? spec.split : Split{}, Origin::lora_up),
                     lora->dropout};
  for (int64_t stage = 0; stage < table.stages(); ++stage)
    adapter_->scales.push_back(lora->scale(table.lora_size(stage, matrix_)));
}

// The small terms come first, so that y is rounded only once at its full size.
void Linear::forward(const Work& work, Tensor y, Tensor x) const {
  Kernels& kernels = work.kernels();
  if (adapter_) {
    Scratch scratch = work.scratch();
    kernels.gemm(y, project_down(work, scratch, x).value,
                 transposed(work.weights.value(adapter_->up)), Write::assign, scale(work));
  }
  if (adds_bias_) {
    if (!adapter_) kernels.fill(y, 0);
    kernels.add_bias(y, work.weights.value(*bias_));
  }
  kernels.gemm(y, x, transposed(work.weights.value(matrix_)),
               adapter_ || adds_bias_ ? Write::add : Write::assign, 1);
  if (matrix_.split == Split::columns) work.sum_shares(y);
}

void Linear::backward(const Work& work, Tensor d_x, Tensor d_y, Tensor x, Write write) const {
  Kernels& kernels = work.kernels();
  kernels.gemm(d_x, d_y, work.weights.value(matrix_), write, 1);
  if (matrix_.trained) {
    kernels.gemm(work.weights.gradient(matrix_), transposed(d_y), x, Write::add, 1);
    if (adds_bias_) kernels.add_column_sums(work.weights.gradient(*bias_), d_y);
  }
  if (adapter_) adapter_backward(work, d_x, d_y, x);
}

double Linear::scale(const Work& work) const {
  return adapter_->scales[static_cast<size_t>(work.weights.stage)];
}

std::optional<Dropout> Linear::dropout(const Work& work) const {
  if (adapter_->dropout == 0 || !work.pass.dropout_key) return {};
  const uint64_t layer = derive(*work.pass.dropout_key, static_cast<uint64_t>(work.weights.stage));
  return Dropout{adapter_->dropout, static_cast<uint32_t>(derive(layer, matrix_.name)),
                 static_cast<uint32_t>(matrix_.own_columns.begin)};
}

Linear::LowRank Linear::project_down(const Work& work, Scratch& scratch, Tensor x) const {
  LowRank low{x, scratch.take("lora.low_rank", adapter_->down.rows())};
  if (const auto mask = dropout(work)) {
    low.input = scratch.take("lora.dropped", x.columns());
    work.kernels().dropout(low.input, x, work.tokens.samples(), work.tokens.positions(), *mask,
                           Write::assign);
  }
  work.kernels().gemm(low.value, low.input, transposed(work.weights.value(adapter_->down)),
                      Write::assign, 1);
  return low;
}

void Linear::adapter_backward(const Work& work, Tensor d_x, Tensor d_y, Tensor x) const {
  Kernels& kernels = work.kernels();
  const StageWeights& weights = work.weights;
  const Adapter& adapter = *adapter_;
  Scratch scratch = work.scratch();
  const LowRank low = project_down(work, scratch, x);
  const Tensor d_low = scratch.take("lora.d_low_rank", low.value.columns());
  kernels.gemm(weights.gradient(adapter.up), transposed(d_y), low.value, Write::add, scale(work));
  kernels.gemm(d_low, d_y, weights.value(adapter.up), Write::assign, scale(work));
  kernels.gemm(weights.gradient(adapter.down), transposed(d_low), low.input, Write::add, 1);

  if (const auto mask = dropout(work)) {
    const Tensor d_dropped = low.input;  // Its value has served.
    kernels.gemm(d_dropped, d_low, weights.value(adapter.down), Write::assign, 1);
    kernels.dropout(d_x, d_dropped, work.tokens.samples(), work.tokens.positions(), *mask,
                    Write::add);
  } else {
    kernels.gemm(d_x, d_low, weights.value(adapter.down), Write::add, 1);
  }
}

}  // namespace longtune
