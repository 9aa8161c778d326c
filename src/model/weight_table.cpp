#include "model/weight_table.h"

#include <numeric>

#include "core/arena.h"

namespace longtune {

int64_t rows_in(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies<>{});
}

Weight WeightTable::declare(WeightSpec spec) {
  Weight weight{std::move(spec)};
  const auto part_of = [&](TensorSplit::Axis axis, int64_t rank) {
    const Span all{0, axis == TensorSplit::columns ? weight.shape.back() : rows_in(weight.shape)};
    if (axis != weight.split.axis) return all;
    return all.share(rank, tensor_rank().count, weight.split.granule);
  };
  weight.index = weights_.size();
  weight.trained = rules_.trains_model || weight.origin != Origin::model;
  weight.own_rows = part_of(TensorSplit::rows, tensor_rank().index);
  weight.own_columns = part_of(TensorSplit::columns, tensor_rank().index);
  weight.most_rows = part_of(TensorSplit::rows, 0).size();
  weight.most_columns = part_of(TensorSplit::columns, 0).size();
  if (weight.trained) {
    const int64_t values = round_up(weight.most_rows * weight.most_columns, aligned_values);
    weight.room = Span{0, values}.shifted(trained_values_);
    trained_values_ = weight.room.end;
  }
  return weights_.emplace_back(std::move(weight));
}

int64_t WeightTable::granule_for(int64_t width) const {
  constexpr int64_t granule = 64;
  return width >= 4 * granule * tensor_rank().count ? granule : 1;
}

}  // namespace longtune
