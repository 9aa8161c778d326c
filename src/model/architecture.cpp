#include "model/architecture.h"

namespace longtune {
namespace {

// The two ends have the vocabulary too, so the middle gets the larger shares.
Span own_layers(const ModelConfig& model, AxisPlace pipeline) {
  const int64_t each = model.layers() / pipeline.count;
  const auto start = [&](int64_t index) {
    return index * each + std::clamp<int64_t>(index - 1, 0, model.layers() % pipeline.count);
  };
  return {start(pipeline.index), start(pipeline.index + 1)};
}

ModelConfig with_only(Span layers, ModelConfig model) {
  model.windows = {model.windows.begin() + layers.begin, model.windows.begin() + layers.end};
  return model;
}

std::vector<std::string> vocabulary_stages(bool tied, bool embeds, bool predicts) {
  std::vector<std::string> stages;
  if (embeds || (predicts && tied)) stages.emplace_back(embedding_name);
  if (predicts && !tied) stages.emplace_back(head_name);
  return stages;
}

std::vector<std::string> layer_stages(Span layers) {
  std::vector<std::string> stages;
  for (int64_t layer = layers.begin; layer < layers.end; ++layer) {
    stages.push_back("model.layers." + std::to_string(layer));
  }
  return stages;
}

}  // namespace

Architecture::Architecture(const ModelConfig& model, std::optional<Lora> adapter,
                           ModelPartition part)
    : partition(part),
      config(with_only(own_layers(model, part.pipeline), model)),
      lora(std::move(adapter)),
      vocabulary_table(vocabulary_stages(config.tied_embeddings, embeds(), predicts()),
                       !lora && !part.frozen, part.tensor),
      layer_table(layer_stages(own_layers(model, part.pipeline)), !lora && !part.frozen,
                  part.tensor, lora),
      final_norm_table({"model.norm"}, !lora && !part.frozen, part.tensor),
      embedding(vocabulary_table.declare(
          "weight", {config.vocabulary, config.hidden},
          {TensorSplit::rows, vocabulary_table.granule_for(config.vocabulary)})),
      attention(layer_table, config, lora),
      mlp(layer_table, config, lora),
      final_norm(final_norm_table, "weight", config.hidden, config.norm_epsilon),
      head(embedding) {}

int64_t Architecture::model_parameters() const {
  int64_t count = 0;
  each_weight([&](const WeightTable& /*table*/, int64_t /*stage*/, const Weight& weight) {
    if (weight.origin == Origin::model) count += weight.whole_size();
  });
  return count;
}

int64_t Architecture::trained_parameters() const {
  int64_t count = 0;
  each_weight([&](const WeightTable& table, int64_t stage, const Weight& weight) {
    if (weight.trained) count += values_in(table.stored_shape(stage, weight));
  });
  return count;
}

double Architecture::cost_of(int64_t length) const {
  const int64_t outputs =
      2 * config.query_width() + 2 * config.key_width() + 3 * config.intermediate;
  int64_t a_token =
      config.hidden * ((config.pooling ? 0 : config.vocabulary) + config.layers() * outputs);
  for (const Window& window : config.windows) {
    const int64_t keys = std::min(length / 2, window.value_or(length));
    a_token += (config.bidirectional ? 4 : 2) * keys * config.query_width();
  }
  return static_cast<double>(length) * static_cast<double>(a_token);
}

}  // namespace longtune
