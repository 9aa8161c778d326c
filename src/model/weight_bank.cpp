#include "model/weight_bank.h"

namespace longtune {

WeightBank::WeightBank(const Room& room, const WeightTable& table)
    : device_(room.device),
      table_(table),
      wide_(room.precision.wide),
      needs_masters_(room.precision.narrow != wide_),
      optimizer_home_(room.layout.homes.optimizer),
      resident_stages_(room.resident_stages),
      frozen_sharding_(room.shards, table.stages(), table.frozen_values()),
      trained_sharding_(room.shards, table.stages(), table.trained_values()),
      frozen_(room.device, frozen_sharding_,
              {"frozen weights", Part::weights, room.layout.homes.weights, room.precision.frozen,
               room.slots, resident_stages_}),
      trained_(room.device, trained_sharding_,
               {"trained weights", Part::weights, room.layout.homes.weights, room.precision.narrow,
                room.slots, resident_stages_}),
      gradients_spec_{"gradients", Part::gradients, room.layout.homes.gradients,
                      wide_,       room.slots,      resident_stages_} {}

StageWeights WeightBank::acquire(Stage stage, Direction direction) {
  return {stage.index, frozen_.acquire(stage), trained_.acquire(stage),
          direction == Direction::backward ? gradients_->acquire(stage) : Lease{}};
}

Store::Spec WeightBank::optimizer_spec(std::string_view name, bool needed) const {
  const int64_t values = needed ? trained_sharding_.shard_values() : 0;
  return {.name = name,
          .part = Part::optimizer,
          .home = optimizer_home_,
          .dtype = wide_,
          .rows = table_.stages() * values,
          .columns = 1,
          .slots = 0,
          .resident_rows = resident_stages_ * values};
}

WeightBank::Held WeightBank::held(int64_t stage, const Weight& weight) const {
  const Sharding& sharding = weight.trained ? trained_sharding_ : frozen_sharding_;
  const Span values = weight.values().overlap(sharding.own());
  if (values.empty()) return {};
  return {sharding.rows(stage, values), values.begin - weight.room.begin};
}

Store& WeightBank::gradients() {
  gradients_->settle();
  return gradients_->own();
}

}  // namespace longtune
