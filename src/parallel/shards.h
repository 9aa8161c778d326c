#pragma once

#include <optional>
#include <vector>

#include "parallel/group.h"
#include "parallel/store.h"

namespace longtune {

// A stage of the model, such as a layer, and the one that is needed after it.
struct Stage {
  int64_t index = 0;
  std::optional<int64_t> next;
};

// How the ranks of a group divide a series of stages, as in ZeRO-3. A stage is one column of values
// or of bytes. Every member has an equally long shard of it, and stores its shards end to end.
class Sharding {
 public:
  // A shard's length is a multiple of `alignment`.
  Sharding(Group group, const std::vector<int64_t>& stage_lengths, int64_t alignment);

  const Group& group() const { return group_; }
  int64_t stages() const { return std::ssize(starts_) - 1; }
  int64_t shard_length(int64_t stage) const { return starts_[stage + 1] - starts_[stage]; }
  int64_t longest_shard() const { return longest_shard_; }
  // The rows of a store that holds this rank's shards: of all stages, and of the last few.
  int64_t stored_rows() const { return starts_.back(); }
  int64_t rows_of_last(int64_t count) const { return stored_rows() - starts_[stages() - count]; }

  // The part of a stage that a member has.
  Span shard(int64_t stage, int64_t member) const {
    return Span{0, shard_length(stage)}.shifted(member * shard_length(stage));
  }
  Span own(int64_t stage) const { return shard(stage, group_.index); }
  // Where this rank stores some of its own part of a stage.
  Span rows(int64_t stage, Span part) const {
    return part.shifted(starts_[stage] - own(stage).begin);
  }
  Piece piece(Stage stage) const {
    return {.rows = rows(stage.index, own(stage.index)),
            .next = stage.next ? rows(*stage.next, own(*stage.next)) : Span{}};
  }

 private:
  Group group_;
  std::vector<int64_t> starts_{0};  // of each stage's shard in the store, and then the end
  int64_t longest_shard_ = 0;
};

// This rank's shards in a store, and buffers on the device for whole stages. A group of one rank
// needs no such buffers.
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

  PendingLease acquire(Stage stage);
  // Call this when the shards have changed.
  void forget_gathered();

 private:
  struct Content {
    std::optional<int64_t> stage;
    Ticket ticket;
  };

  void gather(Stage stage);

  std::vector<Content> contents_;
};

// Gradients: each member accumulates those of a whole stage. While the next stage is in use, they
// are sent to the owners of their shards and added there (a reduce-scatter).
class SummedShards final : public Shards, private Lender {
 public:
  SummedShards(Device& device, const Sharding& sharding, const Spec& spec);

  // The stage's gradients, for kernels to add to.
  PendingLease acquire(Stage stage);
  // Adds the gradients that are still in transit. Until then the store is incomplete.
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
