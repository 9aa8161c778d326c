#include "model/architecture.h"

namespace longtune {
namespace {

std::vector<std::string> vocabulary_stages(const ModelConfig& model) {
  std::vector<std::string> stages{"model.embed_tokens"};
  if (!model.tied_embeddings) stages.emplace_back(head_name);
  return stages;
}

std::vector<std::string> layer_stages(const ModelConfig& model) {
  std::vector<std::string> stages;
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    stages.push_back("model.layers." + std::to_string(layer));
  }
  return stages;
}

}  // namespace

Architecture::Architecture(ModelConfig model, std::optional<Lora> adapter)
    : config(std::move(model)),
      lora(std::move(adapter)),
      vocabulary_table(vocabulary_stages(config), !lora),
      layer_table(layer_stages(config), !lora),
      final_norm_table({"model.norm"}, !lora),
      embedding(vocabulary_table.declare("weight", {config.vocabulary, config.hidden})),
      attention(layer_table, config, lora),
      mlp(layer_table, config, lora),
      final_norm(final_norm_table, "weight", config.hidden, config.norm_epsilon),
      head(embedding) {}

int64_t Architecture::model_parameters() const {
  int64_t count = 0;
  each_weight([&](const WeightTable& /*table*/, int64_t /*stage*/, const Weight& weight) {
    if (weight.origin == Origin::model) count += weight.values().size();
  });
  return count;
}

int64_t Architecture::trained_parameters() const {
  int64_t count = 0;
  each_weight([&](const WeightTable& /*table*/, int64_t /*stage*/, const Weight& weight) {
    if (weight.trained) count += weight.values().size();
  });
  return count;
}

}  // namespace longtune
