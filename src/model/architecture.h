#pragma once

#include "model/mlp.h"
#include "model/self_attention.h"

namespace longtune {

// The part of a model that one rank computes.
struct ModelPartition {
  AxisPlace tensor;
  AxisPlace pipeline;  // The first has the embedding, and the last the head.
  bool frozen = false;
};

// A model's modules and the weights that they declare. It holds no values, so planning, training
// and merging share one. With `lora` only the adapter is trained, and without it everything. Its
// config lists only the layers of its portion.
struct Architecture {
  Architecture(const ModelConfig& model, std::optional<Lora> adapter, ModelPartition part = {});

  bool embeds() const { return partition.pipeline.index == 0; }
  bool predicts() const {
    return !config.pooling && partition.pipeline.index + 1 == partition.pipeline.count;
  }

  // The head is the embedding's own stage when the two are tied.
  static constexpr int64_t embedding_stage = 0;
  int64_t head_stage() const { return vocabulary_table.stages() - 1; }

  // Calls `visit(table, stage, weight)` for every weight of the model and its adapter.
  template <typename Visit>
  void each_weight(Visit visit) const {
    for (const WeightTable* table : {&vocabulary_table, &layer_table, &final_norm_table}) {
      for (int64_t stage = 0; stage < table->stages(); ++stage) {
        for (const Weight& weight : table->weights()) visit(*table, stage, weight);
      }
    }
  }

  int64_t model_parameters() const;
  int64_t trained_parameters() const;
  // The most shares that it can be cut into.
  int64_t most_shares() const {
    return std::min({config.key_heads, config.intermediate, config.vocabulary});
  }
  // About the multiply-adds of a sample's forward.
  double cost_of(int64_t length) const;

  ModelPartition partition;
  ModelConfig config;
  std::optional<Lora> lora;
  WeightTable vocabulary_table;
  WeightTable layer_table;
  WeightTable final_norm_table;

  Weight embedding;
  SelfAttention attention;
  Mlp mlp;
  Norm final_norm;
  Linear head;
};

inline constexpr std::string_view embedding_name = "model.embed_tokens";
inline constexpr std::string_view head_name = "lm_head";

}  // namespace longtune
