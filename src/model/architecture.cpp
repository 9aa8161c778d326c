#include "model/architecture.h"

#include <algorithm>

#include "format/families/family.h"

namespace longtune {
namespace {

// The ranks at the two ends of a pipeline also have the vocabulary, so spare layers go to the
// middle.
Span own_layers(const ModelConfig& model, AxisPlace pipeline) {
  const int64_t each = model.layer_count() / pipeline.count;
  const auto start = [&](int64_t index) {
    return index * each + std::clamp<int64_t>(index - 1, 0, model.layer_count() % pipeline.count);
  };
  return {start(pipeline.index), start(pipeline.index + 1)};
}

ModelConfig with_only(Span layers, ModelConfig model) {
  model.layers = {model.layers.begin() + layers.begin, model.layers.begin() + layers.end};
  return model;
}

}  // namespace

Architecture::Architecture(const ModelConfig& model, std::optional<Lora> adapter,
                           QuantizationRule quantization, ModelPartition part)
    : partition(part),
      config(with_only(own_layers(model, part.pipeline), model)),
      lora(std::move(adapter)),
      quantization_(std::move(quantization)),
      first_layer_(own_layers(model, part.pipeline).begin) {
  if (embeds() || (predicts() && config.tied_embeddings))
    vocabulary_stages_.emplace_back(std::string{embedding_name}, vocabulary_table_, quantization_);
  if (config.per_layer_embedding) {
    const std::string name{"model"};
    const std::shared_ptr<WeightTable> table = new_table(name);
    outside_layers_ = per_layer_.emplace(*table, model).activations();
    if (embeds()) vocabulary_stages_.emplace_back(name, table, quantization_);
  }
  if (predicts() && !config.tied_embeddings)
    vocabulary_stages_.emplace_back(std::string{head_name}, head_table_, quantization_);
  make_layers(model.layer_count());
  declare_lasting_activations(model);
}

std::shared_ptr<const Architecture> Architecture::partitioned(ModelPartition part) const {
  const std::scoped_lock lock{partitions_->mutex};
  auto& made = partitions_->made;
  const auto found = std::ranges::find(made, part, &Architecture::partition);
  if (found != made.end()) return *found;
  return made.emplace_back(
      std::make_shared<const Architecture>(Architecture{config, lora, quantization_, part}));
}

// Every stage of a pipeline has them all, so that it can pass on those that it does not use.
void Architecture::declare_lasting_activations(const ModelConfig& whole) {
  for (const LayerSpec& layer : whole.layers) {
    const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
    if (attention == nullptr) continue;
    std::ranges::copy(lasting_activations(*attention, partition.tensor),
                      std::back_inserter(outside_layers_));
  }
}

Activations::Declared Architecture::activations() const {
  Activations::Declared declared{.hidden = config.hidden,
                                 .by_layers = {},
                                 .first_layer = first_layer_,
                                 .outside_layers = outside_layers_};
  for (const auto& layer : layers_) declared.by_layers.push_back(layer->activations());
  return declared;
}

std::set<std::string> Architecture::whole_copies_in(std::string_view stage) const {
  std::set<std::string> names;
  if (!lora) return names;
  const std::string prefix = std::string{stage} + ".";
  for (const std::string& module : lora->beside.whole) {
    const std::string weight = module + ".weight";
    if (weight.starts_with(prefix)) names.insert(weight.substr(prefix.size()));
  }
  return names;
}

bool Architecture::ends_differ() const {
  return !config.tied_embeddings && lora && lora->beside.changes_an_end();
}

VocabularyMatrix Architecture::declare_end(WeightTable& table, std::string_view name) const {
  return {table, config, lora ? lora->beside.tokens_of(name) : std::vector<int32_t>{}};
}

std::shared_ptr<WeightTable> Architecture::new_table(std::string_view stage) const {
  return std::make_shared<WeightTable>(
      WeightTable::Rules{.trains_model = !lora && !partition.frozen,
                         .tensor_rank = partition.tensor,
                         .lora = lora,
                         .whole_copies = whole_copies_in(stage)});
}

void Architecture::make_layers(int64_t whole_layers) {
  struct Kind {
    std::pair<LayerSpec, std::set<std::string>> spec;  // with its whole copies
    std::shared_ptr<WeightTable> table;
    std::shared_ptr<const Layer> layer;
  };
  std::vector<Kind> kinds;
  for (const LayerSpec& spec : config.layers) {
    const std::string name = "model.layers." + std::to_string(first_layer_ + std::ssize(layers_));
    const std::pair own{spec, whole_copies_in(name)};
    auto kind = std::ranges::find(kinds, own, &Kind::spec);
    if (kind == kinds.end()) {
      const std::shared_ptr<WeightTable> table = new_table(name);
      const BlockSetting setting{.table = *table,
                                 .hidden = config.hidden,
                                 .bidirectional = config.bidirectional,
                                 .per_layer_embedding = config.per_layer_embedding,
                                 .layers = whole_layers};
      kind = kinds.insert(
          kind, {.spec = own, .table = table, .layer = std::make_shared<Layer>(spec, setting)});
    }
    layer_stages_.emplace_back(name, kind->table, quantization_);
    layers_.push_back(kind->layer);
  }
}

LoraSites Architecture::lora_sites() const {
  LoraSites sites{.whole_modules = {std::string{embedding_name}, std::string{head_name}}};
  if (config.family != nullptr) sites.model_type = config.family->model_type;
  each_weight([&](const ModelStage& stage, const Weight& weight) {
    if (weight.projection) {
      sites.modules.emplace_back(module_of(stage.name_in_model(weight)));
      if (weight.projection != ProjectionKind::linear)
        sites.parameters.insert(sites.modules.back());
    }
    sites.has_biases |= weight.is_bias();
    if (weight.is_norm()) sites.whole_modules.emplace_back(module_of(stage.name_in_model(weight)));
  });
  return sites;
}

int64_t Architecture::model_parameters() const {
  int64_t count = 0;
  each_weight([&](const ModelStage& /*stage*/, const Weight& weight) {
    if (weight.is_in_model() && !weight.is_constant) count += weight.whole_size();
  });
  return count;
}

int64_t Architecture::active_parameters() const {
  int64_t count = model_parameters();
  const ExpertsSpec* experts = config.experts();
  each_weight([&](const ModelStage& /*stage*/, const Weight& weight) {
    if (weight.holds_experts())
      count -= weight.whole_size() / experts->count * (experts->count - experts->chosen);
  });
  return count;
}

int64_t Architecture::trained_parameters() const {
  int64_t count = 0;
  each_weight([&](const ModelStage& stage, const Weight& weight) {
    if (weight.trained) count += values_in(stage.stored_shape(weight));
  });
  return count;
}

int64_t Architecture::quantized_parameters() const {
  int64_t count = 0;
  each_weight([&](const ModelStage& stage, const Weight& weight) {
    if (stage.quantization_of(weight)) count += weight.whole_size();
  });
  return count;
}

TensorParallelLimit Architecture::tensor_parallel_limit() const {
  std::vector<TensorParallelLimit> limits;
  for (const auto& layer : layers_)
    std::ranges::copy(layer->tensor_parallel_limits(), std::back_inserter(limits));
  if (per_layer_) limits.push_back(per_layer_->tensor_parallel_limit());
  limits.push_back({config.vocabulary, "vocabulary size"});
  return std::ranges::min(limits, {}, &TensorParallelLimit::ranks);
}

double Architecture::cost_of(int64_t length) const {
  int64_t a_token = config.pooling ? 0 : config.hidden * config.vocabulary;
  for (const auto& layer : layers_) a_token += layer->multiply_adds(length);
  return static_cast<double>(length) * static_cast<double>(a_token);
}

}  // namespace longtune
