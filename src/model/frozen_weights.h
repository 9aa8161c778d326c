#pragma once

#include <span>

#include "model/model_stage.h"
#include "parallel/shards.h"

namespace longtune {

// What becomes of quantized weights when their stage is handed out.
enum class Unpacking {
  all,   // They are unpacked once, for all the tokens of a pass.
  none,  // Kernels read their codes, which is faster for a few tokens.
};

// What comes to the device when an offloaded stage is handed out.
enum class Fetching {
  all,
  // For generation, whose few tokens choose few experts. Sharded weights still come whole.
  all_but_experts,
};

// How a stage is handed out.
struct Handout {
  Unpacking unpacking = Unpacking::all;
  Fetching fetching = Fetching::all;
};

// A tensor-parallel rank's part of a quantized weight, at the start of `bytes`. Its rows have the
// same length on every rank.
QuantizedMatrix quantized_part(Tensor bytes, const Weight& weight, const Quantization& format);

// The frozen weights of some stages. They are stored, sharded, offloaded and gathered as raw bytes,
// and become matrices only when a stage is handed out. Each rank loads all of a replicated stage,
// which then never travels.
class FrozenWeights {
 public:
  // The part of one weight that this rank stores. It may be empty.
  struct Held {
    Tensor home;    // [count, 1]: values, or the int32 words of a quantized weight
    int64_t first;  // which of the tensor-parallel rank's values or words comes first
  };

  // Plain weights have the dtype of `spec`, and quantized ones become `unpacked_dtype`. The
  // transfer slots have room for `most`.
  FrozenWeights(Device& device, std::span<const ModelStage> stages, const Group& shards,
                int64_t replicated_stages, const Shards::Spec& spec, DType unpacked_dtype,
                Fetching most);

  PendingLease acquire(Stage stage, Fetching fetching);
  // A matrix for each weight of a stage whose bytes are leased. It is empty for a trained weight,
  // and has the bytes of one that stays packed. Those that were unpacked last until the next call.
  // Experts that were not fetched are views of their home.
  std::vector<Tensor> matrices_in(Tensor bytes, int64_t stage, Unpacking unpacking);

  Held held(int64_t stage, const Weight& weight);
  // The bytes of each stage that lies whole on the device, and is used where it lies.
  std::vector<Tensor> stages_in_place();

 private:
  // The alignment of each stack of weights and each shard, in bytes.
  int64_t alignment() const { return aligned_values * size_of(dtype_); }
  // Where each weight begins among the stage's bytes, and then where the stage ends. Experts lie
  // after all other weights.
  std::vector<int64_t> offsets_in(const ModelStage& stage) const;
  std::vector<int64_t> stage_bytes() const;
  int64_t bytes_before_experts(int64_t stage) const;
  Shards::Spec spec_of_bytes(Shards::Spec spec, Fetching most) const;
  Span bytes_of(const ModelStage& stage, const Weight& weight, int64_t offset) const;
  int64_t most_unpacked_values() const;

  Device& device_;
  std::span<const ModelStage> stages_;
  DType dtype_;
  Sharding sharding_;
  GatheredShards bytes_;
  Tensor unpacked_;  // room for one stage's quantized weights, as values
};

}  // namespace longtune
