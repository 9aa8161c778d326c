#include "model/weight_table.h"

#include <fmt/format.h>

#include "core/arena.h"
#include "format/adapter.h"

namespace longtune {

Weight WeightTable::declare(std::string name, Shape shape, Origin origin) {
  const bool trained = trains_model_ || origin != Origin::model;
  int64_t& end = trained ? trained_values_ : frozen_values_;
  weights_.push_back({std::move(name), std::move(shape), origin, trained, end});
  end = round_up(weights_.back().values().end, Arena::alignment / size_of(DType::bfloat16));
  return weights_.back();
}

std::string WeightTable::stored_name(int64_t stage, const Weight& weight) const {
  return fmt::format("{}{}.{}", weight.origin == Origin::model ? "" : adapter_prefix,
                     stages_[static_cast<size_t>(stage)], weight.name);
}

}  // namespace longtune
