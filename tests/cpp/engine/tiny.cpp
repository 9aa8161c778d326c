#include "engine/tiny.h"

#include <nlohmann/json.hpp>

#include "core/random.h"

namespace longtune {
namespace {

template <typename Visit>
void each_weight(Trainer& trainer, Visit visit) {
  for (Optimizer& optimizer : trainer.optimizers()) {
    WeightBank& bank = optimizer.bank();
    for (int64_t stage = 0; stage < bank.table().stages(); ++stage) {
      for (const Weight& weight : bank.table().weights()) visit(bank, stage, weight);
    }
  }
}

Tensor view_of(const std::vector<double>& values) {
  return Tensor::on_host(values.data(), DType::float64, 1, std::ssize(values));
}

void randomise(Trainer& trainer) {
  each_weight(trainer, [&](WeightBank& bank, int64_t stage, const Weight& weight) {
    const Span rows = bank.rows_of(stage, weight);
    uint64_t key = derive(0, bank.table().stored_name(stage, weight));
    std::vector<double> values(static_cast<size_t>(rows.size()));
    for (double& value : values) value = uniform(key = derive(key, 0)) - 0.5;
    for (Store* store : {&bank.masters(), &bank.trained(), &bank.frozen()}) {
      if (weight.trained == (store == &bank.frozen())) continue;
      trainer.device().upload(store->at_home(rows), view_of(values));
    }
  });
  for (Optimizer& optimizer : trainer.optimizers()) optimizer.clear_moments();
}

void append_state(std::vector<double>& numbers, Trainer& trainer) {
  each_weight(trainer, [&](WeightBank& bank, int64_t stage, const Weight& weight) {
    if (!weight.trained) return;
    const Span rows = bank.rows_of(stage, weight);
    for (Store* store : {&bank.gradients(), &bank.masters()}) {
      const std::vector<double> values(static_cast<size_t>(rows.size()));
      trainer.device().download(view_of(values), store->at_home(rows));
      numbers.insert(numbers.end(), values.begin(), values.end());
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
  return {read_model_config({config, "The tiny config"}), std::move(lora)};
}

Lora tiny_lora() { return {4, 8, 0.1, false, {projection_names.begin(), projection_names.end()}}; }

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

Outcome train(Backend& backend, const Job& job, const Layout& layout, const Batch& batch,
              const std::function<void()>& around_steps) {
  Device device{backend, footprint_of(job, layout, backend.traits()).bytes()};
  Trainer trainer{device, job, layout};
  randomise(trainer);
  std::vector<double> numbers;
  if (around_steps) around_steps();
  for (const int64_t step : {1, 2}) {
    const StepResult result = trainer.compute_gradients(batch.samples(), step);
    trainer.apply({.step = step, .rate = 0.01, .decay = 0.1});
    numbers.insert(numbers.end(), {result.loss, result.gradient_norm});
    if (around_steps) around_steps();
  }
  numbers.push_back(trainer.evaluate(batch.samples()));
  append_state(numbers, trainer);
  return {numbers, device.peak()};
}

}  // namespace longtune
