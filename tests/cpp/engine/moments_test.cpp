// AdamW with 8-bit moments. The gradients are given and not computed, so every layout must give the
// same bits, although each cuts the blocks in other places.

#include <gtest/gtest.h>

#include <fstream>
#include <sstream>

#include "backend/cpu/cpu_backend.h"
#include "core/random.h"
#include "engine/deferring.h"
#include "engine/threads.h"
#include "engine/tiny.h"
#include "train/moment_files.h"

namespace longtune {
namespace {

// Calls `visit(bank, its rows, where each of those is in the whole weight, the weight's name)`.
template <typename Visit>
void each_held(ModelWeights& weights, Visit visit) {
  for (WeightBank* bank : weights.banks()) {
    for (int64_t stage = 0; stage < std::ssize(bank->stages()); ++stage) {
      for (const Weight& weight : bank->stages()[stage].weights()) {
        if (!weight.trained) continue;
        const WeightBank::Held held = bank->held(stage, weight);
        std::vector<int64_t> places;
        for (int64_t own = held.first; own < held.first + held.rows.size(); ++own) {
          places.push_back((weight.own_rows.begin + own / weight.columns()) * weight.shape.back() +
                           weight.own_columns.begin + own % weight.columns());
        }
        visit(*bank, held.rows, places, bank->stages()[stage].stored_name(weight));
      }
    }
  }
}

// They span four decades, so a part of a block seldom has the block's peak.
void give_gradients(ModelWeights& weights, int64_t step) {
  each_held(weights, [&](WeightBank& bank, Span rows, const auto& places, const std::string& name) {
    const uint64_t key = derive(static_cast<uint64_t>(step), name);
    std::vector<double> values;
    for (const int64_t place : places) {
      const double draw = 2 * uniform(derive(key, place)) - 1;
      values.push_back(std::copysign(std::pow(1e-4, std::sqrt(std::abs(draw))), draw));
    }
    weights.device().upload(bank.gradients().at_home(rows),
                            Tensor::on_host(values.data(), DType::float64, 1, rows.size()));
  });
}

class EightBitMoments : public testing::Test {
 protected:
  struct State {
    std::string file;  // the saved moments
    std::map<std::string, std::vector<float>> masters;

    bool operator==(const State&) const = default;
  };

  // Its k_proj and v_proj are too small for codes, and lie in a stack with q_proj, which is not.
  static Architecture model_of(int64_t intermediate, int64_t layers = 3,
                               std::optional<Lora> lora = {}) {
    return tiny_model(std::move(lora), fmt::format(R"({{
      "hidden_size": 70, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 12,
      "intermediate_size": {}, "num_hidden_layers": {}}})",
                                                   intermediate, layers));
  }

  static Job job_of(const Architecture& model, OptimizerKind kind = OptimizerKind::adamw_8bit) {
    return {.model = model,
            .workload = {.step_tokens = 8},
            .precision = {DType::bfloat16, DType::bfloat16},
            .optimizer = kind,
            .host_threads = 2};
  }

  static Layout layout_of(Mesh mesh, Homes homes = {}) { return {8, 8, Keep::input, homes, mesh}; }

  // If the steps do not begin at 1, the moments are those that the last run saved.
  State run(const Architecture& model, const Layout& layout, Span steps = {1, 4}) const {
    const Job job = job_of(model);
    State state;
    std::mutex mutex;
    Wires wires;
    on_threads(layout.mesh.devices(), [&](Rank rank) {
      const auto cpu = make_cpu_backend(1);
      Deferring backend{*cpu};
      WiredNetwork wired{wires, rank};
      DeferringNetwork network{wired, backend};
      Device device{backend, footprint_of(job, layout, backend.traits()).bytes(), network,
                    testing::TempDir()};
      ModelRunner runner{device, job, layout};
      randomise(runner.weights());
      runner.optimizer().clear_moments();
      if (steps.begin > 1) load_moments(runner.optimizer(), StoredTensors::of_file(path_));
      runner.trainer();
      for (int64_t step = steps.begin; step < steps.end; ++step) {
        give_gradients(runner.weights(), step);
        runner.optimizer().apply({.kind = job.optimizer, .step = step, .rate = 0.01, .decay = 0.1});
      }
      save_moments(runner.optimizer(), path_);
      const std::lock_guard lock{mutex};
      read_masters(state, runner.weights());
    });
    state.file = (std::ostringstream{} << std::ifstream{path_, std::ios::binary}.rdbuf()).str();
    return state;
  }

  void TearDown() override { std::filesystem::remove(path_); }

 private:
  static void read_masters(State& state, ModelWeights& weights) {
    each_held(weights, [&](WeightBank& bank, Span rows, const auto& places, const auto& name) {
      std::vector<float> own(places.size());
      weights.device().download(Tensor::on_host(own.data(), DType::float32, 1, rows.size()),
                                bank.masters().at_home(rows));
      std::vector<float>& whole = state.masters[name];
      if (!places.empty()) whole.resize(std::max<size_t>(whole.size(), places.back() + 1));
      for (size_t at = 0; at < own.size(); ++at) whole[places[at]] = own[at];
    });
  }

  Path path_ = Path{testing::TempDir()} / fmt::format("moments-{}.safetensors", getpid());
};

// With a width of 1,700, a rank has no value of some blocks between its first and its last.
TEST_F(EightBitMoments, AreTheSameOnEveryLayout) {
  for (const int64_t intermediate : {101, 1700}) {
    const Architecture model = model_of(intermediate, intermediate > 1000 ? 1 : 3);
    const State expected = run(model, layout_of({}));
    Layout mixed = layout_of({.data = 2, .tensor = 3}, all_at(Home::disk));
    mixed.resident_layers = model.config.layer_count() - 1;
    mixed.replicated_layers = 1;
    for (const Layout& layout :
         {layout_of({}, all_at(Home::disk)), layout_of({.context = 3}), layout_of({.tensor = 3}),
          layout_of({.data = 7}, {.optimizer = Home::host}),
          layout_of({.tensor = 2}, {.weights = Home::host, .gradients = Home::host}), mixed}) {
      EXPECT_TRUE(run(model, layout) == expected) << intermediate << " " << layout.mesh.devices();
    }
  }
}

TEST_F(EightBitMoments, AreTheSameOnEveryLayoutWithLora) {
  Lora lora = tiny_lora();
  lora.rank = 59;
  const Architecture model = model_of(101, 2, lora);
  const State expected = run(model, layout_of({}));
  EXPECT_TRUE(run(model, layout_of({.data = 2, .tensor = 3})) == expected);
  EXPECT_TRUE(run(model, layout_of({.data = 3}, all_at(Home::host))) == expected);
}

// With one key head on each of three ranks, a block of LoRA's B holds parts of two of its sections.
TEST_F(EightBitMoments, AreTheSameOnEveryLayoutForFusedMatrices) {
  ModelConfig config = model_of(101, 2).config;
  for (LayerSpec& layer : config.layers) {
    layer.mixer =
        AttentionSpec{.heads = 90, .key_heads = 3, .head_dim = 2, .rotary = {}, .is_fused = true};
    layer.mlp().is_fused = true;
  }
  const Lora lora{.rank = 23, .alpha = 8, .targets = {"qkv_proj", "gate_up_proj"}};
  for (const Architecture& model : {Architecture{config, {}}, Architecture{config, lora}}) {
    const State expected = run(model, layout_of({}));
    EXPECT_TRUE(run(model, layout_of({.tensor = 3})) == expected);
    EXPECT_TRUE(run(model, layout_of({.data = 2, .tensor = 2}, all_at(Home::host))) == expected);
  }
}

TEST_F(EightBitMoments, GoOnFromAFileOnAnotherLayout) {
  const Architecture model = model_of(101);
  const std::string expected = run(model, layout_of({})).file;
  run(model, layout_of({.context = 3}), {1, 2});
  run(model, layout_of({.data = 2, .tensor = 3}, all_at(Home::disk)), {2, 3});
  EXPECT_TRUE(run(model, layout_of({}), {3, 4}).file == expected);
}

// The weights with float32 moments are a tiny share here. A block of 256 values has two float32
// scales.
TEST_F(EightBitMoments, TakeTwoBytesAValueInThePlan) {
  const Architecture model = model_of(200'000);
  const auto values = static_cast<double>(model.trained_parameters());
  for (const int64_t ranks : {1, 3}) {
    const Usage usage = footprint_of(job_of(model), layout_of({.context = ranks}), {}).device;
    const int64_t bytes = ranks * usage.parts.at(static_cast<size_t>(Part::optimizer));
    EXPECT_NEAR(static_cast<double>(bytes) / values, 4 + 2 + 8.0 / 256, 0.005) << ranks;
  }
}

TEST_F(EightBitMoments, TrainInArenasOfTheRehearsedSize) {
  const Architecture model = model_of(101);
  const Batch batch{{8}, model.config.vocabulary};
  const Job job = job_of(model);
  const Mesh mesh{.context = 2, .tensor = 3};
  const Outcome on_device = train_deferred(job, layout_of(mesh), batch);
  const Layout offloaded = layout_of(mesh, all_at(Home::disk));
  const Outcome on_disk = train_deferred(job, offloaded, batch);
  EXPECT_TRUE(same_bits(on_disk, on_device));
  EXPECT_EQ(on_disk.peak, footprint_of(job, offloaded, cpu_traits(1)));
}

using SlowEightBitMoments = EightBitMoments;

// Its matrices take several chunks, and a thread on the host may get only empty blocks.
TEST_F(SlowEightBitMoments, AreTheSameInSeveralChunks) {
  const Architecture model = model_of(60'000, 1);
  const State expected = run(model, layout_of({}), {1, 3});
  EXPECT_TRUE(run(model, layout_of({.data = 2, .tensor = 3}, all_at(Home::disk)), {1, 3}) ==
              expected);
}

}  // namespace
}  // namespace longtune
