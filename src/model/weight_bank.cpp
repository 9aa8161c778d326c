#include "model/weight_bank.h"

namespace longtune {

WeightBank::WeightBank(Device& device, const WeightTable& table, const Precision& precision,
                       const Homes& homes, int slots)
    : table_(table),
      wide_(precision.wide),
      optimizer_home_(homes.optimizer),
      frozen_(device, {"frozen weights", Part::weights, homes.weights, precision.frozen,
                       table.stages() * table.frozen_values(), 1, table.frozen_values(), slots}),
      trained_(device, {"trained weights", Part::weights, homes.weights, precision.narrow,
                        table.stages() * table.trained_values(), 1, table.trained_values(), slots}),
      gradients_(device,
                 {"gradients", Part::gradients, homes.gradients, precision.wide,
                  table.stages() * table.trained_values(), 1, table.trained_values(), slots}),
      masters_(device, optimizer_spec("masters", precision.narrow != precision.wide)) {}

StageWeights WeightBank::acquire(Stage stage, Direction direction) {
  const Piece trained = piece(stage, table_.trained_values());
  return {stage.index, frozen_.acquire(piece(stage, table_.frozen_values()), Access::read),
          trained_.acquire(trained, Access::read),
          direction == Direction::backward ? gradients_.acquire(trained, Access::update) : Lease{}};
}

Store::Spec WeightBank::optimizer_spec(std::string_view name, bool needed) const {
  const int64_t values = needed ? table_.trained_values() : 0;
  return {name,
          Part::optimizer,
          optimizer_home_,
          wide_,
          table_.stages() * values,
          1,
          std::min(values, chunk_values)};
}

Span WeightBank::rows_of(int64_t stage, const Weight& weight) const {
  return weight.values().shifted(
      stage * (weight.trained ? table_.trained_values() : table_.frozen_values()));
}

Piece WeightBank::piece(Stage stage, int64_t stage_values) {
  const auto rows = [&](int64_t index) {
    return Span{0, stage_values}.shifted(index * stage_values);
  };
  return {rows(stage.index), stage.next ? rows(*stage.next) : Span{}};
}

}  // namespace longtune
