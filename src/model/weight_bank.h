#pragma once

#include "model/weight_table.h"
#include "parallel/store.h"

namespace longtune {

// A stage, and the one that is needed after it.
struct Stage {
  int64_t index = 0;
  std::optional<int64_t> next;
};

// One stage's weights, on the device for as long as this lives.
struct StageWeights {
  int64_t stage;
  Lease frozen;
  Lease trained;
  Lease gradients;  // only in backward

  Tensor value(const Weight& weight) const {
    return within(weight.trained ? trained : frozen, weight);
  }
  // To be added to. Empty for a frozen weight.
  Tensor gradient(const Weight& weight) const {
    return weight.trained ? within(gradients, weight) : Tensor{};
  }

 private:
  static Tensor within(Tensor stage_values, const Weight& weight) {
    return stage_values.slice(weight.values()).reshaped(weight.rows(), weight.columns());
  }
};

// The most values that the optimizer works on at once.
inline constexpr int64_t chunk_values = 1 << 21;

// The values and gradients of a weight table. Each store is one column, stage after stage, and all
// stores of trained values have them in the same places.
class WeightBank {
 public:
  // `slots` stages can be on the device at once when their home is elsewhere.
  WeightBank(Device& device, const WeightTable& table, const Precision& precision,
             const Homes& homes, int slots);

  const WeightTable& table() const { return table_; }
  StageWeights acquire(Stage stage, Direction direction);

  // Another wide value for each trained one, at the optimizer's home and reached by the chunk.
  Store::Spec optimizer_spec(std::string_view name, bool needed) const;

  // Where a weight lies in each store that has it.
  Span rows_of(int64_t stage, const Weight& weight) const;

  Store& frozen() { return frozen_; }
  Store& trained() { return trained_; }
  Store& gradients() { return gradients_; }
  // Where the trained weights are wide already, they are their own masters.
  bool has_masters() const { return !masters_.empty(); }
  Store& masters() { return has_masters() ? masters_ : trained_; }

 private:
  static Piece piece(Stage stage, int64_t stage_values);

  const WeightTable& table_;
  DType wide_;
  Home optimizer_home_;
  Store frozen_;
  Store trained_;
  Store gradients_;
  Store masters_;
};

}  // namespace longtune
