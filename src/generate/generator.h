#pragma once

#include "generate/bystander.h"
#include "generate/cache.h"
#include "generate/sampler.h"
#include "model/decoder.h"
#include "parallel/host_collectives.h"
#include "train/job.h"

namespace longtune {

// One rank's part in taking tokens through a copy of the model. The ranks of a copy make the same
// calls. It takes the memory for its cache when it is made, and a rehearsal runs it as it is.
class Generator {
 public:
  // The layout's `sequence_tokens` is the size of the cache, and a step takes at most one tile.
  Generator(ModelWeights& weights, const Job& job, const Layout& layout);

  Device& device() const { return device_; }
  const Layout& layout() const { return layout_; }
  const Groups& groups() const { return groups_; }
  int64_t most_sequences() const { return most_sequences_; }
  const Architecture& model() const { return model_; }
  const Cache& cache() const { return cache_; }

  // Feeds of one token come first. The host waits until the step is done. A copy without feeds
  // makes the call too, since the others may need its shards of the weights.
  void forward(std::span<const Feed> feeds, const Sampling& sampling = {});

  // The rank that chooses a copy's tokens.
  int64_t predicting_rank(int64_t copy) const;
  // On that rank: a token for each feed of the last step that predicts, if any did.
  std::span<const int32_t> chosen() const { return sampler_.chosen(); }

 private:
  void compute(std::span<const Feed> feeds, const Sampling& sampling);
  int64_t write_tokens(std::span<const Feed> feeds);
  void receive_from_earlier_stage(const Tile& tile);
  void send_to_next_stage(const Tile& tile);
  void predict(const Pass& pass, std::span<const Feed> feeds, const Sampling& sampling);

  Device& device_;
  Precision precision_;
  Layout layout_;
  Layout step_layout_;  // whose packed sequence is one tile
  Groups groups_;
  const Architecture& model_;  // this rank's partition
  Span own_layers_;            // of that partition
  int64_t most_sequences_;
  Bystander bystander_;
  Decoder decoder_;
  Cache cache_;
  Store tokens_;
  Tensor host_tokens_;
  Sampler sampler_;
};

}  // namespace longtune
