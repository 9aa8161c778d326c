#pragma once

#include <functional>
#include <set>

#include "model/frozen_weights.h"

namespace longtune {

class WeightBank;

// Which values the trained weights have. A new LoRA adapter starts with B = 0, so its starting
// version is the model with the adapter off.
enum class Version { current, starting };

// One stage's weights, on the device for as long as this lives.
class StageWeights {
 public:
  StageWeights(WeightBank& bank, Stage stage, Direction direction, Handout handout);
  StageWeights(const StageWeights&) = delete;
  StageWeights& operator=(const StageWeights&) = delete;
  ~StageWeights() noexcept(false);

  int64_t index() const { return index_; }  // among the stages of its bank
  const ModelStage& stage() const { return stage_; }

  Tensor value(const Weight& weight) const {
    return weight.trained ? within(trained_, weight) : frozen_[weight.index];
  }
  // Whether the weight's stack was left as it is stored. Then only `multiply` can use it.
  bool stays_packed(const Weight& weight) const {
    return unpacking_ == Unpacking::none && stage_.is_unpacked(weight);
  }
  // y = or += x W^T, for a weight that stays packed.
  void multiply(Tensor y, Tensor x, const Weight& weight, Write write) const;
  // The matrices of a weight that has one for each expert, however they are stored.
  GroupedFactor grouped(const Weight& weight) const;
  // To be added to, in the backward pass. Empty for a frozen weight.
  Tensor gradient(const Weight& weight) const {
    return weight.trained ? within(gradients_, weight) : Tensor{};
  }
  // The same two for a whole stack, as one matrix of so many columns.
  Tensor values(const WeightStack& stack, int64_t columns) const {
    return stacked(stack, &StageWeights::value, columns);
  }
  Tensor gradients(const WeightStack& stack, int64_t columns) const {
    return stack.front().trained ? stacked(stack, &StageWeights::gradient, columns) : Tensor{};
  }

 private:
  Tensor stacked(const WeightStack& stack, Tensor (StageWeights::*matrix_of)(const Weight&) const,
                 int64_t columns) const;
  static Tensor within(Tensor stage_values, const Weight& weight) {
    return stage_values.slice(weight.values()).reshaped(weight.rows(), weight.columns());
  }

  WeightBank& bank_;
  int64_t index_;
  const ModelStage& stage_;
  Unpacking unpacking_;
  Lease frozen_bytes_;
  Lease trained_;
  Lease gradients_;
  std::vector<Tensor> frozen_;  // by the weights' indices
};

// The most values that the optimizer works on at once, where that takes a buffer.
inline constexpr int64_t chunk_values = 1 << 21;

// A rank's shards of the weights and gradients of a series of stages, such as the layers. The
// stages may differ in their weights, and take turns in the same transfer slots. A trained value
// has the same row in all stores that hold something for it.
class WeightBank {
 public:
  // The part of a trained weight that this rank stores. It may be empty.
  struct Held {
    Span rows;      // in each store of trained values
    int64_t first;  // which of the tensor-parallel rank's values comes first
  };

  struct Room {
    Device& device;
    const Precision& precision;
    const Layout& layout;
    const Group& shards;
    int slots = 1;                // how many stages can be brought to the device at once
    int64_t resident_stages = 0;  // so many of the last stages are never offloaded
    int64_t replicated_stages = 0;
    Fetching most_fetched = Fetching::all;
    bool keeps_starting_version = false;
  };

  WeightBank(const Room& room, std::span<const ModelStage> stages);

  std::span<const ModelStage> stages() const { return stages_; }
  bool is_resident(int64_t stage) const { return stage >= std::ssize(stages_) - resident_stages_; }
  // Equal for stages that do the same work, have the same home, and are replicated alike.
  int64_t kind_of(int64_t stage) const { return kinds_[stage]; }

  StageWeights acquire(Stage stage, Direction direction, Handout handout = {}) {
    return {*this, stage, direction, handout};
  }
  // Every rank calls this when the weights change, whether or not it holds any of them.
  void forget_gathered() { trained_.forget_gathered(); }
  // Replicated stages exchange their trained weights only before a step's passes, and their
  // gradients only after them.
  void gather_replicas() { trained_in_use().gather_replicas(); }
  void clear_replicas_gradients() { gradients_->clear_replicas(); }
  void sum_replicas_gradients() { gradients_->sum_replicas(); }

  // Copies the trained weights. The copy lives where the optimizer's state does.
  void keep_as_starting_version();
  void use(Version version) { version_ = version; }

  FrozenWeights& frozen() { return frozen_; }

  const Sharding& trained_sharding() const { return trained_sharding_; }
  Held held(int64_t stage, const Weight& trained_weight) const;
  Store& trained() { return trained_.own(); }

  // Training takes these from the arenas later than the weights, and gives them back sooner.
  void take_masters() { masters_.emplace(device_, optimizer_spec("masters", needs_masters_)); }
  void drop_masters() { masters_.reset(); }
  void take_gradients() { gradients_.emplace(device_, trained_sharding_, gradients_spec_); }
  void drop_gradients();

  Store& gradients();
  // For a bank that is not sharded, whose backward passes add to the stored gradients themselves.
  // The next such pass starts each stage from zero, without fetching it. `on_added` gets a stage's
  // gradients after each pass over it, before they leave the device.
  using OnAdded = std::function<void(int64_t stage, Tensor gradients)>;
  void restart_gradients(OnAdded on_added);

  // Trained weights that are float32 already need no master copy.
  bool has_masters() const { return masters_ && !masters_->empty(); }
  Store& masters() { return has_masters() ? *masters_ : trained(); }
  // For one more wide value for each trained one, at the optimizer's home. It is worked on there.
  Store::Spec optimizer_spec(std::string_view name, bool needed) const;

 private:
  friend class StageWeights;

  std::vector<int64_t> find_kinds() const;
  GatheredShards& trained_in_use() { return version_ == Version::current ? trained_ : *starting_; }
  PendingLease acquire_gradients(Stage stage);

  Device& device_;
  std::span<const ModelStage> stages_;
  DType wide_;
  bool needs_masters_;
  Home optimizer_home_;
  int64_t resident_stages_;
  FrozenWeights frozen_;
  Sharding trained_sharding_;
  std::vector<int64_t> kinds_;
  GatheredShards trained_;
  std::optional<GatheredShards> starting_;
  Version version_ = Version::current;
  Shards::Spec gradients_spec_;
  std::optional<SummedShards> gradients_;
  std::set<int64_t> stale_gradients_;  // stages
  OnAdded on_added_;
  std::optional<Store> masters_;
};

}  // namespace longtune
