#include "model/linear.h"

#include "core/error.h"
#include "core/random.h"

namespace longtune {
namespace {

// A low-rank value that gradient checkpointing would not recompute anyway is worth keeping longer.
Activation low_rank_for(const Linear::Spec& spec) {
  using enum Activation::Lifetime;
  if (spec.repeat == Linear::Repeat::always) return {.name = spec.low_rank_name, .lifetime = tile};
  return {.name = spec.low_rank_name,
          .kept_by = spec.repeat == Linear::Repeat::never ? Keep::attention : Keep::all,
          .lifetime = spec.repeat == Linear::Repeat::all_tiles_first ? layer : tile};
}

int64_t outputs_named(const std::string& name, std::span<const Linear::Projection> projections) {
  int64_t outputs = 0;
  for (const Linear::Projection& projection : projections)
    outputs += projection.name == name ? projection.outputs : 0;
  return outputs;
}

}  // namespace

Linear::Linear(WeightTable& table, const Spec& spec)
    : adds_bias_(spec.bias &&
                 (spec.split != TensorSplit::columns || table.tensor_rank().index == 0)),
      repeat_(spec.repeat),
      low_rank_(low_rank_for(spec)) {
  std::vector<WeightSpec> matrices;
  std::vector<WeightSpec> biases;
  for (const auto& [name, outputs, granule] : spec.projections) {
    const int64_t all_outputs = outputs_named(name, spec.projections);
    const int64_t before = outputs_named(name, std::span{spec.projections}.first(matrices.size()));
    ensure(!spec.bias || outputs == all_outputs, "a fused matrix has no bias");
    matrices.push_back({.name = name + ".weight",
                        .shape = {all_outputs, spec.inputs},
                        .split = {spec.split, granule},
                        .projection = spec.kind,
                        .section = {before, before + outputs}});
    const TensorSplit by_outputs{TensorSplit::columns, granule};
    biases.push_back({.name = name + ".bias",
                      .shape = {outputs},
                      .split = spec.split == TensorSplit::rows ? by_outputs : TensorSplit{}});
  }
  matrices_ = table.declare_stack(matrices);
  if (spec.bias) biases_ = table.declare_stack(biases);
  for (const Weight& matrix : matrices_)
    columns_.push_back(Span{0, matrix.rows()}.shifted(columns_.empty() ? 0 : outputs()));
  if (table.lora()) declare_adapters(table);
}

void Linear::declare_adapters(WeightTable& table) {
  dropout_ = table.lora()->dropout;
  const bool by_rows = matrices_.front().split.axis == TensorSplit::rows;
  std::vector<WeightSpec> downs;
  for (const Weight& matrix : matrices_) {
    const int64_t rank = table.lora()->largest_rank(projection_of(module_of(matrix.name)));
    if (rank == 0 || matrix.is_later_section()) continue;
    adapters_.push_back({.adapted = matrix});
    downs.push_back({.name = lora_name(matrix.name, 'A'),
                     .shape = {rank, matrix.shape.back()},
                     .split = by_rows ? TensorSplit{} : matrix.split,
                     .origin = Origin::lora_down});
  }
  downs_ = table.declare_stack(downs);
  for (size_t index = 0; index < adapters_.size(); ++index) {
    Adapter& adapter = adapters_[index];
    adapter.down = downs_[index];
    adapter.ranks = Span{0, adapter.down.rows()}.shifted(low_rank_.width);
    low_rank_.width = adapter.ranks.end;
    for (size_t projection = 0; projection < matrices_.size(); ++projection) {
      const Weight& matrix = matrices_[projection];
      if (matrix.name != adapter.adapted.name) continue;
      const Weight up = table.declare({.name = lora_name(matrix.name, 'B'),
                                       .shape = {matrix.shape.front(), adapter.ranks.size()},
                                       .split = by_rows ? matrix.split : TensorSplit{},
                                       .origin = Origin::lora_up,
                                       .section = matrix.section});
      adapter.ups.push_back({.matrix = up, .columns = columns_of(projection)});
    }
  }
}

// In both passes the small terms come first, so that a sum is rounded only once at its full size.
void Linear::forward(const LayerTile& tile, Tensor y, Tensor x) const {
  Kernels& kernels = tile.kernels();
  const bool adapted = !adapters_.empty();
  if (adapted) adapters_forward(tile, y, x);
  if (adds_bias_) {
    if (!adapted) kernels.fill(y, 0);
    kernels.add_bias(y, tile.weights.values(biases_, outputs()));
  }
  const Write write = adapted || adds_bias_ ? Write::add : Write::assign;
  if (tile.weights.stays_packed(matrices_.front())) {
    for (size_t index = 0; index < matrices_.size(); ++index)
      tile.weights.multiply(y.slice_columns(columns_of(index)), x, matrices_[index], write);
  } else {
    kernels.gemm(y, x, transposed(matrix(tile)), write, 1);
  }
  if (matrices_.front().split.axis == TensorSplit::columns) tile.all_reduce(y);
}

void Linear::backward(const LayerTile& tile, Tensor d_x, Tensor d_y, Tensor x) const {
  Kernels& kernels = tile.kernels();
  const bool adapted = !adapters_.empty();
  if (adapted) adapters_backward(tile, d_x, d_y, x);
  if (!d_x.empty()) kernels.gemm(d_x, d_y, matrix(tile), adapted ? Write::add : Write::assign, 1);
  if (!matrices_.front().trained) return;
  kernels.gemm(tile.weights.gradients(matrices_, x.columns()), transposed(d_y), x, Write::add, 1);
  if (adds_bias_) kernels.add_column_sums(tile.weights.gradients(biases_, outputs()), d_y);
}

Tensor Linear::matrix(const LayerTile& tile) const {
  return tile.weights.values(matrices_, matrices_.front().columns());
}

Dropout Linear::dropout_of(const Adapter& adapter, const LayerTile& tile) const {
  const Weight& matrix = adapter.adapted;
  const uint64_t layer =
      derive(*tile.pass.dropout_key, static_cast<uint64_t>(tile.weights.index()));
  return {.probability = dropout_,
          .key = static_cast<uint32_t>(derive(layer, matrix.name)),
          .first_column = static_cast<uint32_t>(matrix.own_columns.begin)};
}

// Calls `body(ranks, input, its dropout if any)`. Without dropout all adapters have x itself as
// their input, and share one call. With it each has an input of its own, in scratch memory.
template <typename Body>
void Linear::each_adapter_input(const LayerTile& tile, Tensor x, Body body) const {
  if (dropout_ == 0 || !tile.pass.dropout_key) return body({0, low_rank_.width}, x, {});
  Scratch scratch = tile.scratch();
  const Tensor dropped = scratch.take("lora.dropped", x.columns());
  for (const Adapter& adapter : adapters_) {
    const Dropout dropout = dropout_of(adapter, tile);
    tile.kernels().dropout(dropped, x, tile.tokens.samples(), tile.tokens.positions(), dropout,
                           Write::assign);
    body(adapter.ranks, dropped, dropout);
  }
}

// Assigns all of y.
void Linear::adapters_forward(const LayerTile& tile, Tensor y, Tensor x) const {
  Kernels& kernels = tile.kernels();
  const Tensor downs = tile.weights.values(downs_, x.columns());
  const Lease low = tile.write(low_rank_);
  each_adapter_input(tile, x, [&](Span ranks, Tensor input, std::optional<Dropout> /*dropout*/) {
    kernels.gemm(low.slice_columns(ranks), input, transposed(downs.slice(ranks)), Write::assign, 1);
  });

  int64_t assigned = 0;
  const auto clear_up_to = [&](int64_t column) {
    if (assigned < column) kernels.fill(y.slice_columns({assigned, column}), 0);
  };
  for (const Adapter& adapter : adapters_) {
    for (const auto& [up, columns] : adapter.ups) {
      clear_up_to(columns.begin);
      kernels.gemm(y.slice_columns(columns), low.slice_columns(adapter.ranks),
                   transposed(tile.weights.value(up)), Write::assign,
                   tile.weights.stage().lora_scale(adapter.down));
      assigned = columns.end;
    }
  }
  clear_up_to(outputs());
}

// Assigns d_x, unless it is empty.
void Linear::adapters_backward(const LayerTile& tile, Tensor d_x, Tensor d_y, Tensor x) const {
  Kernels& kernels = tile.kernels();
  const StageWeights& weights = tile.weights;
  const Tensor downs = tile.weights.values(downs_, x.columns());
  const Tensor d_downs = tile.weights.gradients(downs_, x.columns());
  const bool is_lost = repeat_ == Repeat::never && !tile.layer.keeps(low_rank_);
  const Lease low = is_lost ? tile.write(low_rank_) : tile.read(low_rank_);
  Scratch scratch = tile.scratch();
  const Tensor d_low = scratch.take("lora.d_low_rank", low.columns());

  for (const auto& [adapted, down, ups, ranks] : adapters_) {
    for (const auto& [up, columns] : ups) {
      kernels.gemm(d_low.slice_columns(ranks), d_y.slice_columns(columns), weights.value(up),
                   up.is_later_section() ? Write::add : Write::assign,
                   weights.stage().lora_scale(down));
    }
  }
  each_adapter_input(tile, x, [&](Span ranks, Tensor input, std::optional<Dropout> dropout) {
    const Tensor down = downs.slice(ranks);
    const Tensor d_own = d_low.slice_columns(ranks);
    if (is_lost) kernels.gemm(low.slice_columns(ranks), input, transposed(down), Write::assign, 1);
    kernels.gemm(d_downs.slice(ranks), transposed(d_own), input, Write::add, 1);
    if (d_x.empty()) return;
    if (!dropout) return kernels.gemm(d_x, d_own, down, Write::assign, 1);
    const Tensor d_dropped = input;  // The dropped input is not needed again.
    kernels.gemm(d_dropped, d_own, down, Write::assign, 1);
    kernels.dropout(d_x, d_dropped, tile.tokens.samples(), tile.tokens.positions(), *dropout,
                    ranks.begin == 0 ? Write::assign : Write::add);
  });
  for (const auto& [adapted, down, ups, ranks] : adapters_) {
    for (const auto& [up, columns] : ups) {
      kernels.gemm(weights.gradient(up), transposed(d_y.slice_columns(columns)),
                   low.slice_columns(ranks), Write::add, weights.stage().lora_scale(down));
    }
  }
}

}  // namespace longtune
