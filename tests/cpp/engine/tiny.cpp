#include "engine/tiny.h"

#include <gtest/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "backend/cpu/cpu_backend.h"
#include "core/random.h"
#include "core/tensor.h"
#include "engine/deferring.h"
#include "engine/threads.h"
#include "objective/contrast.h"
#include "objective/preference.h"

namespace longtune {
namespace {

template <typename Visit>
void each_weight(ModelWeights& weights, Visit visit) {
  for (WeightBank* bank : weights.banks()) {
    for (int64_t stage = 0; stage < std::ssize(bank->stages()); ++stage) {
      for (const Weight& weight : bank->stages()[stage].weights()) visit(*bank, stage, weight);
    }
  }
}

Tensor view_of(const std::vector<double>& values) {
  return Tensor::on_host(values.data(), DType::float64, 1, std::ssize(values));
}

// The places in the whole weight of the values that a rank stores.
std::vector<int64_t> indices_of(const Weight& weight, int64_t first, int64_t count) {
  std::vector<int64_t> indices;
  for (int64_t own = first; own < first + count; ++own) {
    indices.push_back((weight.own_rows.begin + own / weight.columns()) * weight.shape.back() +
                      weight.own_columns.begin + own % weight.columns());
  }
  return indices;
}

// A rank's part of a quantized weight whose codes and scales depend only on their places in it.
std::vector<int32_t> random_words(const Weight& weight, const Quantization& format, uint64_t key) {
  QuantizedMatrix part = quantized_part({}, weight, format);
  std::vector<int32_t> words(part.words.size());
  part.words = Tensor::on_host(words.data(), DType::int32, part.rows(), part.words.columns());
  for (int64_t row = 0; row < part.rows(); ++row) {
    std::vector<uint8_t> codes;
    for (const int64_t index : indices_of(weight, row * part.columns, part.columns))
      codes.push_back(derive(key, index) % 16);
    const int64_t first =
        format.block_of(weight.own_rows.begin + row, weight.own_columns.begin, weight.shape.back());
    std::vector<float> scales(part.words.columns() - part.code_words());
    for (int64_t at = 0; at < std::ssize(scales); ++at)
      scales[at] = static_cast<float>(uniform(derive(key, first + at)) / 2);
    part.write_row(row, codes, scales);
  }
  return words;
}

// The reference is about as surprised as a random model.
SampleLoss loss_for(const Job& job, const Batch& batch, HostCollectives collectives) {
  if (!job.task.summarizes) return {};
  if (job.task.head == Task::Head::pooling) {
    return [&batch, collectives](auto gradients, auto vectors, auto /*changed*/) {
      Metrics metrics;
      const std::array<int64_t, 2> queries{0, 2};
      cpu::ThreadPool pool{1};
      return Contrast{batch.samples(), queries, 5, collectives, pool}.loss(gradients, vectors,
                                                                           metrics);
    };
  }
  std::vector<double> reference;
  for (const Sample& sample : batch.samples()) reference.push_back(4.0 * sample.trained_tokens());
  return [&batch, reference](auto gradients, auto summaries, auto /*changed*/) {
    Metrics metrics;
    const PreferenceRules rules{.losses = {"sigmoid"}, .beta = 0.02};
    return Preference{rules, batch.samples(), reference}.loss(gradients, summaries, metrics);
  };
}

std::optional<Lora> lora_on_all_of(const ModelConfig& model) {
  Lora lora = tiny_lora();
  Architecture{model, {}}.each_weight([&](const ModelStage& /*stage*/, const Weight& weight) {
    if (weight.projection) lora.targets.emplace(projection_of(module_of(weight.name)));
  });
  return lora;
}

void append_state(Outcome& outcome, ModelWeights& weights) {
  each_weight(weights, [&](WeightBank& bank, int64_t stage, const Weight& weight) {
    if (!weight.trained) return;
    const WeightBank::Held held = bank.held(stage, weight);
    const std::vector<int64_t> indices = indices_of(weight, held.first, held.rows.size());
    for (Store* store : {&bank.gradients(), &bank.masters()}) {
      const Span tensor = Span{0, weight.whole_size()}.shifted(std::ssize(outcome.numbers));
      outcome.tensors.push_back(tensor);
      outcome.numbers.resize(tensor.end);
      if (!weight.is_split() && weights.model().partition.tensor.index > 0) continue;
      const std::vector<double> values(indices.size());
      weights.device().download(view_of(values), store->at_home(held.rows));
      for (size_t own = 0; own < values.size(); ++own) {
        outcome.numbers[tensor.begin + indices[own]] = values[own];
      }
    }
  });
}

}  // namespace

Architecture tiny_model(std::optional<Lora> lora, const std::string& changes) {
  Json config = Json::parse(R"({
    "model_type": "qwen3", "vocab_size": 61, "hidden_size": 24, "intermediate_size": 40,
    "num_hidden_layers": 5, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "attention_bias": true, "use_sliding_window": true, "sliding_window": 21,
    "max_window_layers": 2})");
  config.update(Json::parse(changes));
  const bool bidirectional = config.erase("bidirectional") > 0;
  ModelConfig model = read_model_config({config, "The tiny config"});
  model.bidirectional = bidirectional;
  return {model, std::move(lora)};
}

Architecture tiny_linked_model(bool with_lora) {
  ModelConfig model = tiny_model({}, R"({"tie_word_embeddings": true})").config;
  model.per_layer_embedding = {.vocabulary = model.vocabulary, .width = 6, .norm = {1e-3}};
  model.logit_cap = 3;
  for (int64_t index = 0; index < model.layer_count(); ++index) {
    LayerSpec& layer = model.layers[index];
    AttentionSpec& attention = layer.attention();
    attention.window = index == 1 || index == 4 ? Window{} : Window{6};
    attention.sharing = index < 2 ? KeySharing::lends : KeySharing::borrows;
    attention.head_norms = {.rule = {1e-3, 1}, .normalizes_values = true};
    attention.keys_are_values = !attention.window;
    layer.mlp() = {.width = 40, .activation = Gate::gelu_tanh, .is_fused = true};
    layer.around_feed_forward.after = {"after_feed_forward", {1e-3, 1}};
    layer.has_scalar = true;
  }
  return {model, with_lora ? lora_on_all_of(model) : std::nullopt};
}

Architecture tiny_mixture(bool with_lora, const QuantizationRule& quantization) {
  ModelConfig model = tiny_model({}).config;
  for (LayerSpec& layer : model.layers) layer.attention().has_sinks = true;
  const ExpertsSpec plain{
      .name = "mlp.experts", .count = 7, .chosen = 3, .width = 12, .router = {.name = "mlp.gate"}};
  model.layers[0].feed_forward = plain;

  ExpertsSpec with_biases = plain;
  with_biases.activation = Gate::clamped(1.7, 1.5);
  with_biases.bias = with_biases.router.bias = true;
  model.layers[2].feed_forward = with_biases;

  SharedExpertSpec gated{
      .shared = {.width = 20, .name = "mlp.shared", .output_gate = "mlp.shared_gate"},
      .experts = plain};
  gated.experts.router.normalizes = false;
  model.layers[3].feed_forward = gated;

  const Normalization rule{1e-3, 1};
  SharedExpertSpec normed{.shared = {.width = 20},
                          .experts = plain,
                          .around_shared = {{{"before_shared", rule}}, {{"after_shared", rule}}},
                          .after_experts = {{"after_experts", rule}}};
  normed.experts.router.norm = rule;
  normed.experts.input_norm = {"before_experts", rule};
  model.layers[4].feed_forward = normed;
  model.layers[4].around_feed_forward = {.after = {{"after_feed_forward", rule}}};
  return {model, with_lora ? lora_on_all_of(model) : std::nullopt, quantization};
}

Architecture tiny_hybrid(bool with_lora, const QuantizationRule& quantization) {
  ModelConfig model = tiny_model({}).config;
  model.layers[1].attention().has_gates = true;
  for (const size_t index : {0, 2, 3, 4}) {
    model.layers[index].mixer =
        DeltaNetSpec{.heads = {.key_heads = 3, .value_heads = 6, .key_dim = 7, .value_dim = 5},
                     .taps = 4,
                     .norm = {1e-3},
                     .is_grouped_by_heads = index == 4};
  }
  return {model, with_lora ? lora_on_all_of(model) : std::nullopt, quantization};
}

Lora tiny_lora() {
  const std::vector<std::string> all = tiny_model({}).lora_sites().projections();
  return {.rank = 4, .alpha = 8, .dropout = 0.1, .targets = {all.begin(), all.end()}};
}

Homes all_at(Home home) { return {home, home, home, home, home}; }

Batch::Batch(const std::vector<int64_t>& lengths, int64_t vocabulary) {
  uint64_t key = 0;
  for (const int64_t length : lengths) {
    std::vector<int32_t> ids;
    std::vector<int32_t> labels;
    for (int64_t token = 0; token < length; ++token) {
      key = derive(key, 0);
      ids.push_back(static_cast<int32_t>(key % static_cast<uint64_t>(vocabulary)));
      labels.push_back(uniform(key) < 0.3 ? no_label : ids.back());
    }
    store_.add({length, ids.data(), labels.data()});
  }
  for (int64_t sample = 0; sample < store_.size(); ++sample) samples_.push_back(store_[sample]);
}

void randomise(ModelWeights& weights) {
  each_weight(weights, [&](WeightBank& bank, int64_t stage, const Weight& weight) {
    const uint64_t key = derive(0, bank.stages()[stage].stored_name(weight));
    const auto values = [&](int64_t first, int64_t count) {
      std::vector<double> drawn;
      for (const int64_t index : indices_of(weight, first, count))
        drawn.push_back(uniform(derive(key, index)) - 0.5);
      return drawn;
    };
    const auto fill = [&](Tensor home, int64_t first) {
      if (home.empty()) return;
      const auto& format = bank.stages()[stage].quantization_of(weight);
      if (!format) return weights.device().upload(home, view_of(values(first, home.size())));
      const std::vector<int32_t> words = random_words(weight, *format, key);
      weights.device().upload(home, Tensor::on_host(&words[first], DType::int32, 1, home.size()));
    };
    if (weight.trained) {
      const WeightBank::Held held = bank.held(stage, weight);
      fill(bank.masters().at_home(held.rows), held.first);
      fill(bank.trained().at_home(held.rows), held.first);
    } else {
      const FrozenWeights::Held held = bank.frozen().held(stage, weight);
      fill(held.home, held.first);
    }
  });
}

Outcome train(Backend& backend, const Job& job, const Layout& layout, const Batch& batch,
              const std::function<void()>& around_steps, Network& network) {
  Device device{backend, footprint_of(job, layout, backend.traits()).bytes(), network,
                testing::TempDir()};
  ModelRunner runner{device, job, layout};
  Trainer& trainer = runner.trainer();
  randomise(runner.weights());
  runner.optimizer().clear_moments();
  const SampleLoss loss = loss_for(job, batch, HostCollectives{network});
  Outcome outcome;
  std::vector<double>& numbers = outcome.numbers;
  if (around_steps) around_steps();
  for (const int64_t step : {1, 2}) {
    const StepResult result = trainer.compute_gradients(batch.samples(), step, loss);
    runner.optimizer().apply({.kind = job.optimizer, .step = step, .rate = 0.01, .decay = 0.1});
    numbers.insert(numbers.end(), {result.loss, result.gradient_norm});
    if (around_steps) around_steps();
  }
  numbers.push_back(trainer.evaluate(batch.samples(), loss).loss);
  append_state(outcome, runner.weights());
  outcome.peak = device.peak();
  return outcome;
}

Outcome on_mesh(Mesh mesh, const std::function<Outcome(Rank)>& train_rank) {
  std::vector<Outcome> ranks(mesh.devices());
  on_threads(mesh.devices(), [&](Rank rank) { ranks[rank.index] = train_rank(rank); });
  Outcome joined = ranks.front();
  for (size_t rank = 1; rank < ranks.size(); ++rank) {
    const std::vector<double>& numbers = ranks[rank].numbers;
    EXPECT_TRUE(
        std::equal(numbers.begin(), numbers.begin() + Outcome::scalars, joined.numbers.begin()));
    for (size_t at = Outcome::scalars; at < numbers.size(); ++at) joined.numbers[at] += numbers[at];
  }
  return joined;
}

double distance(const Outcome& some, const Outcome& other) {
  double squares = 0;
  for (size_t index = 0; index < some.numbers.size(); ++index) {
    squares += std::pow(some.numbers[index] - other.numbers.at(index), 2);
  }
  return std::sqrt(squares);
}

void expect_parity(const Outcome& outcome, const Outcome& expected) {
  for (const size_t loss : {0, 2, 4})
    EXPECT_NEAR(outcome.numbers[loss], expected.numbers[loss], 1e-5);
  for (const size_t norm : {1, 3})
    EXPECT_NEAR(outcome.numbers[norm] / expected.numbers[norm], 1, 1e-4);
  for (const Span tensor : expected.tensors) {
    double errors = 0;
    double squares = 0;
    for (int64_t at = tensor.begin; at < tensor.end; ++at) {
      errors += std::pow(outcome.numbers[at] - expected.numbers[at], 2);
      squares += std::pow(expected.numbers[at], 2);
    }
    ASSERT_LE(std::sqrt(errors), 1e-4 * std::sqrt(squares)) << "the tensor at " << tensor.begin;
  }
}

Outcome train_deferred(const Job& job, const Layout& layout, const Batch& batch) {
  Wires wires;
  return on_mesh(layout.mesh, [&](Rank rank) {
    const auto cpu = make_cpu_backend(1);
    Deferring backend{*cpu};
    WiredNetwork wired{wires, rank};
    DeferringNetwork network{wired, backend};
    return train(backend, job, layout, batch, {}, network);
  });
}

}  // namespace longtune
