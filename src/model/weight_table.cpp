#include "model/weight_table.h"

#include <numeric>

#include "core/arena.h"

namespace longtune {

int64_t rows_in(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies<>{});
}

Weight WeightTable::own_part_of(const WeightSpec& spec) const {
  Weight weight{spec};
  const Span rows = spec.section.empty() ? Span{0, rows_in(spec.shape)} : spec.section;
  const auto part_of = [&](TensorSplit::Axis axis, int64_t rank) {
    const Span all = axis == TensorSplit::columns ? Span{0, weight.shape.back()} : rows;
    if (axis != weight.split.axis) return all;
    return all.share(rank, tensor_rank().count, weight.split.granule);
  };
  if (rules_.whole_copies.contains(weight.name)) weight.origin = Origin::whole_copy;
  weight.trained = (rules_.trains_model && !weight.is_constant) || weight.origin != Origin::model;
  weight.own_rows = part_of(TensorSplit::rows, tensor_rank().index);
  weight.own_columns = part_of(TensorSplit::columns, tensor_rank().index);
  weight.most_rows = part_of(TensorSplit::rows, 0).size();
  weight.most_columns = part_of(TensorSplit::columns, 0).size();
  return weight;
}

// The last weight has all the padding, so that a stack takes the same room on every rank.
WeightStack WeightTable::declare_stack(const std::vector<WeightSpec>& specs) {
  WeightStack stack;
  int64_t own_values = 0;
  int64_t most_values = 0;
  for (const WeightSpec& spec : specs) {
    Weight& weight = stack.emplace_back(own_part_of(spec));
    weight.index = weights_.size();
    weight.stack = stack.front().index;
    weight.padded_values = weight.rows() * weight.columns();
    own_values += weight.padded_values;
    most_values += weight.most_rows * weight.most_columns;
    if (stack.size() == specs.size())
      weight.padded_values += round_up(most_values, aligned_values) - own_values;
    if (weight.trained) {
      weight.room = Span{0, weight.padded_values}.shifted(trained_values_);
      trained_values_ = weight.room.end;
    }
    weights_.push_back(weight);
  }
  return stack;
}

int64_t WeightTable::granule_for(int64_t width) const {
  constexpr int64_t granule = 64;
  return width >= 4 * granule * tensor_rank().count ? granule : 1;
}

}  // namespace longtune
