#pragma once

#include <optional>

#include "parallel/group.h"
#include "parallel/store.h"

namespace longtune {

// A stage of the model, such as a layer, and the one that is needed after it.
struct Stage {
  int64_t index = 0;
  std::optional<int64_t> next;
};

// How a group shares out one column of values for each stage: every member has one equal run of
// each, and stores its runs one after another.
class Sharding {
 public:
  Sharding(Group group, int64_t stages, int64_t stage_values);

  const Group& group() const { return group_; }
  int64_t stages() const { return stages_; }
  int64_t shard_values() const { return shard_values_; }

  // Of a stage's values, those that a member has.
  Span shard(int64_t member) const {
    return Span{0, shard_values_}.shifted(member * shard_values_);
  }
  Span own() const { return shard(group_.index); }
  // Where this rank stores some of its own values of a stage.
  Span rows(int64_t stage, Span values) const {
    return values.shifted(stage * shard_values_ - own().begin);
  }
  Piece piece(Stage stage) const {
    return {rows(stage.index, own()), stage.next ? rows(*stage.next, own()) : Span{}};
  }

 private:
  Group group_;
  int64_t stages_;
  int64_t shard_values_;
};

// This rank's shards, in a store, and room on the device for whole stages. A rank that is alone
// needs no such room.
class Shards {
 public:
  struct Spec {
    std::string_view name;
    Part part;
    Home home;
    DType dtype;
    int slots;  // the stages that are on the device at once
    int64_t resident_stages;
  };

  Shards(Device& device, const Sharding& sharding, const Spec& spec);

  Store& own() { return own_; }

 protected:
  size_t slot_of(int64_t stage) const { return static_cast<size_t>(stage) % wholes_.size(); }

  Device& device_;
  Sharding sharding_;
  Store own_;
  std::vector<Tensor> wholes_;
};

// Weights: a stage is gathered from all shards while the one before it is in use.
class GatheredShards final : public Shards {
 public:
  GatheredShards(Device& device, const Sharding& sharding, const Spec& spec)
      : Shards(device, sharding, spec), contents_(wholes_.size()) {}

  Lease acquire(Stage stage);
  // The shards have changed.
  void forget_gathered();

 private:
  struct Content {
    std::optional<int64_t> stage;
    Ticket ticket;
  };

  void gather(Stage stage);

  std::vector<Content> contents_;
};

// Gradients: each member adds up a whole stage's, and while the next stage is in use they travel to
// their shards and are added there.
class SummedShards final : public Shards, private Lender {
 public:
  SummedShards(Device& device, const Sharding& sharding, const Spec& spec);

  // To be added to.
  Lease acquire(Stage stage);
  // Adds what is still on its way. Until then the store is incomplete.
  void settle();

 private:
  struct Delivery {
    Stage stage;
    Span part;  // of the shard
    Ticket ticket;
  };

  void release(size_t slot, bool completed) override;
  Tensor addend_for(int64_t member, const Delivery& delivery) const;
  Tensor arrival(int64_t hop, const Delivery& delivery) const;

  Tensor inbox_;  // a row for each other member
  Stage lent_;
  std::optional<Delivery> on_its_way_;
};

}  // namespace longtune
