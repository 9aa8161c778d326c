#pragma once

#include <optional>

#include "model/weight_table.h"
#include "parallel/shards.h"

namespace longtune {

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

// The most values that the optimizer works on at once, where that takes a buffer.
inline constexpr int64_t chunk_values = 1 << 21;

// A rank's shards of the values and gradients of a weight table. All stores of trained values have
// them in the same places.
class WeightBank {
 public:
  // The part of a weight that this rank stores. It may be empty.
  struct Held {
    Span rows;      // in each store that has the weight
    int64_t first;  // among the values of the rank's share of the weight
  };

  struct Room {
    Device& device;
    const Precision& precision;
    const Layout& layout;
    const Group& shards;
    int slots = 1;                // the stages that can be brought to the device at once
    int64_t resident_stages = 0;  // the last, whose home is the device
  };

  WeightBank(const Room& room, const WeightTable& table);

  const WeightTable& table() const { return table_; }
  const Sharding& trained_sharding() const { return trained_sharding_; }
  StageWeights acquire(Stage stage, Direction direction);

  // Every rank calls this when the weights change, whether or not it holds any of them.
  void forget_gathered() { trained_.forget_gathered(); }

  // Another wide value for each trained one, at the optimizer's home. It is worked on where it is.
  Store::Spec optimizer_spec(std::string_view name, bool needed) const;

  bool is_resident(int64_t stage) const { return stage >= table_.stages() - resident_stages_; }
  Held held(int64_t stage, const Weight& weight) const;

  Store& frozen() { return frozen_.own(); }
  Store& trained() { return trained_.own(); }

  // Training takes these from the arenas later than the weights, and gives them back sooner.
  void take_masters() { masters_.emplace(device_, optimizer_spec("masters", needs_masters_)); }
  void drop_masters() { masters_.reset(); }
  void take_gradients() { gradients_.emplace(device_, trained_sharding_, gradients_spec_); }
  void drop_gradients() { gradients_.reset(); }

  Store& gradients();
  // Where the trained weights are wide already, they are their own masters.
  bool has_masters() const { return masters_ && !masters_->empty(); }
  Store& masters() { return has_masters() ? *masters_ : trained(); }

 private:
  Device& device_;
  const WeightTable& table_;
  DType wide_;
  bool needs_masters_;
  Home optimizer_home_;
  int64_t resident_stages_;
  Sharding frozen_sharding_;
  Sharding trained_sharding_;
  GatheredShards frozen_;
  GatheredShards trained_;
  Shards::Spec gradients_spec_;
  std::optional<SummedShards> gradients_;
  std::optional<Store> masters_;
};

}  // namespace longtune
