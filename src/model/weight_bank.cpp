#include "model/weight_bank.h"

namespace longtune {

WeightBank::WeightBank(Device& device, const WeightTable& table, const Precision& precision,
                       const Homes& homes, const Group& group, int slots)
    : table_(table),
      wide_(precision.wide),
      optimizer_home_(homes.optimizer),
      frozen_sharding_(group, table.stages(), table.frozen_values()),
      trained_sharding_(group, table.stages(), table.trained_values()),
      frozen_(device, frozen_sharding_,
              {"frozen weights", Part::weights, homes.weights, precision.frozen, slots}),
      trained_(device, trained_sharding_,
               {"trained weights", Part::weights, homes.weights, precision.narrow, slots}),
      gradients_(device, trained_sharding_,
                 {"gradients", Part::gradients, homes.gradients, precision.wide, slots}),
      masters_(device, optimizer_spec("masters", precision.narrow != precision.wide)) {}

StageWeights WeightBank::acquire(Stage stage, Direction direction) {
  return {stage.index, frozen_.acquire(stage), trained_.acquire(stage),
          direction == Direction::backward ? gradients_.acquire(stage) : Lease{}};
}

Store::Spec WeightBank::optimizer_spec(std::string_view name, bool needed) const {
  const int64_t values = needed ? trained_sharding_.shard_values() : 0;
  return {name,
          Part::optimizer,
          optimizer_home_,
          wide_,
          table_.stages() * values,
          1,
          std::min(values, chunk_values)};
}

WeightBank::Held WeightBank::held(int64_t stage, const Weight& weight) const {
  const Sharding& sharding = weight.trained ? trained_sharding_ : frozen_sharding_;
  const Span values = weight.values().overlap(sharding.own());
  if (values.empty()) return {};
  return {sharding.rows(stage, values), values.begin - weight.room.begin};
}

// Whoever asks for the shards may change them.
Store& WeightBank::trained() {
  trained_.forget_gathered();
  return trained_.own();
}

Store& WeightBank::gradients() {
  gradients_.settle();
  return gradients_.own();
}

}  // namespace longtune
