#include "model/weight_table.h"

#include <fmt/format.h>

#include "core/arena.h"

namespace longtune {

Weight WeightTable::declare(std::string name, Shape shape, TensorSplit split, Origin origin) {
  const auto own = [&](TensorSplit::Axis axis, int64_t index) {
    const Span all{0, axis == TensorSplit::columns ? shape.back() : rows_in(shape)};
    return axis == split.axis ? all.share(index, share_.count, split.granule) : all;
  };
  const bool trained = trains_model_ || origin != Origin::model;
  int64_t& end = trained ? trained_values_ : frozen_values_;
  const int64_t largest = own(TensorSplit::rows, 0).size() * own(TensorSplit::columns, 0).size();
  const Span room{end, round_up(end + largest, aligned_values)};
  end = room.end;
  weights_.push_back({std::move(name), shape, origin, trained, split.axis,
                      own(TensorSplit::rows, share_.index), own(TensorSplit::columns, share_.index),
                      room});
  return weights_.back();
}

int64_t WeightTable::granule_for(int64_t width) const {
  constexpr int64_t granule = 64;
  return width >= 4 * granule * share_.count ? granule : 1;
}

std::string WeightTable::name_in_model(int64_t stage, const Weight& weight) const {
  return fmt::format("{}.{}", stages_[static_cast<size_t>(stage)], weight.name);
}

std::string WeightTable::stored_name(int64_t stage, const Weight& weight) const {
  const std::string name = name_in_model(stage, weight);
  return weight.origin == Origin::model ? name : name_in_adapter(name, lora_->on_bare_model);
}

Shape WeightTable::stored_shape(int64_t stage, const Weight& weight) const {
  Shape shape = weight.shape;
  if (weight.origin != Origin::model)
    shape[weight.origin == Origin::lora_down ? 0 : 1] = lora_size(stage, weight).rank;
  return shape;
}

Lora::Size WeightTable::lora_size(int64_t stage, const Weight& weight) const {
  return lora_->size_in(module_of(name_in_model(stage, weight)));
}

}  // namespace longtune
