#include <gtest/gtest.h>

#include <map>

#include "backend/cpu/cpu_backend.h"
#include "core/random.h"
#include "engine/deferring.h"
#include "engine/threads.h"
#include "engine/tiny.h"
#include "generate/batcher.h"

namespace longtune {
namespace {

using Answers = std::map<int64_t, std::vector<int32_t>>;

class Generation : public testing::Test {
 protected:
  static constexpr int64_t new_tokens = 9;

  static Layout layout(int64_t tile, int64_t cache, Mesh mesh = {}, Home weights = Home::device) {
    return {tile, cache, Keep::nothing, {.weights = weights}, mesh};
  }

  // Calls `use(batcher)` on every rank, with copies and exchanges deferred. Returns the fullest's
  // bytes.
  template <typename Use>
  int64_t on_every_rank(const Layout& layout, Use use) const {
    Wires wires;
    std::vector<int64_t> peaks(layout.mesh.devices());
    on_threads(layout.mesh.devices(), [&](Rank rank) {
      const auto cpu = make_cpu_backend(1);
      Deferring deferring{*cpu};
      WiredNetwork wired{wires, rank};
      DeferringNetwork network{wired, deferring};
      Device device{deferring, footprint_of(job_, layout, cpu->traits()).bytes(), network,
                    testing::TempDir()};
      ModelRunner runner{device, job_, layout};
      randomise(runner.weights());
      Generator& generator = runner.start_generating(job_, layout);
      Batcher batcher{generator, {sampling_, {3}, 5}};
      use(batcher, rank);
      peaks[rank.index] = device.peak().bytes().device;
    });
    return std::ranges::max(peaks);
  }

  Answers answer(const Layout& layout) const {
    std::vector<Answers> ranks(layout.mesh.devices());
    const int64_t peak = on_every_rank(layout, [&](Batcher& batcher, Rank rank) {
      const std::vector<Sample>& all = prompts_.samples();
      for (int64_t next = 0; next < std::ssize(all) || !batcher.is_idle();) {
        while (next < std::ssize(all) &&
               batcher.admit(next, {all[next].ids, all[next].ids + all[next].length},
                             all[next].length + new_tokens)) {
          ++next;
        }
        for (const Batcher::Token& token : batcher.step(false).tokens)
          ranks[rank.index][token.number].push_back(token.id);
      }
    });
    EXPECT_EQ(peak, footprint_of(job_, layout, cpu_traits(1)).bytes().device);
    EXPECT_EQ(std::ranges::count(ranks, ranks.front()), std::ssize(ranks));
    return ranks.front();
  }

  // The one token that answers a prompt, and how many went through the model for it.
  static std::pair<int32_t, int64_t> turn(Batcher& batcher, std::span<const int32_t> prompt) {
    const int64_t before = batcher.fed_tokens();
    EXPECT_TRUE(batcher.admit(0, prompt, std::ssize(prompt) + 1));
    std::vector<Batcher::Token> tokens;
    while (!batcher.is_idle()) tokens = batcher.step(false).tokens;
    return {tokens.at(0).id, batcher.fed_tokens() - before};
  }

  Architecture model_ =
      tiny_model(tiny_lora(), R"({"num_hidden_layers": 5, "tie_word_embeddings": true})");
  Batch prompts_{{41, 1, 2, 17, 30, 5, 23, 8}, model_.config.vocabulary};
  Job job_{.model = model_, .task = tasks::generation, .workload = {.step_samples = 3}};
  Sampling sampling_{.repetition_penalty = 1.3, .temperature = 1, .top_k = 40, .top_p = 0.95};
};

TEST_F(Generation, SamplesTheSameAnswersUnderEveryLayoutInThePlannedMemory) {
  const Answers alone = answer(layout(1, 50));
  ASSERT_EQ(alone.size(), prompts_.samples().size());
  for (const Layout& other :
       {layout(64, 500), layout(7, 70), layout(7, 70, {3, 1, 1}), layout(7, 70, {1, 1, 2}),
        layout(7, 70, {1, 1, 1, 2}), layout(7, 70, {1, 1, 1, 3}), layout(7, 70, {1, 1, 1, 5}),
        layout(16, 90, {2, 1, 2, 2}), layout(7, 70, {1, 1, 1, 2}, Home::host),
        layout(7, 70, {}, Home::disk)}) {
    EXPECT_EQ(answer(other), alone) << other.tile_tokens << " on " << other.mesh.devices();
  }
}

// The first layout's caches do not roll. Some stages of the pipelines only pass borrowed keys on.
TEST_F(Generation, SoItDoesWhenLayersBorrowKeysFromRollingCaches) {
  model_ = tiny_linked_model(true);
  job_.workload.step_samples = 9;
  const Answers alone = answer(layout(64, 50));
  job_.workload.step_samples = 3;
  Layout one_window = layout(7, 70);
  one_window.cached_windows = 1;
  for (const Layout& other :
       {layout(1, 50), layout(64, 500), one_window, layout(4, 70), layout(7, 70, {1, 1, 1, 5}),
        layout(16, 90, {1, 1, 2, 2}, Home::host)}) {
    EXPECT_EQ(answer(other), alone) << other.tile_tokens << " on " << other.mesh.devices();
  }
}

// Blocks of 64 run across the experts' rows, so each expert begins at another place in one.
TEST_F(Generation, SoItDoesWithExpertsThatAreFetchedOneByOne) {
  const QuantizationRule four_bits = [](const std::string& /*name*/) {
    return Quantization{.block = 64};
  };
  for (const QuantizationRule& rule : {QuantizationRule{}, four_bits}) {
    model_ = tiny_mixture(true, rule);
    const Answers alone = answer(layout(64, 500));
    for (const Layout& other :
         {layout(7, 70, {}, Home::disk), layout(16, 90, {1, 1, 2, 2}, Home::host)})
      EXPECT_EQ(answer(other), alone) << other.tile_tokens << " on " << other.mesh.devices();
  }
}

// Sequences take over the slots of those that have ended.
TEST_F(Generation, SoItDoesWithRecurrentStates) {
  model_ = tiny_hybrid(true);
  const Answers alone = answer(layout(1, 50));
  Layout one_slot = layout(7, 500);
  one_slot.cached_windows = 1;
  for (const Layout& other : {layout(64, 500), one_slot, layout(2, 70, {3, 1, 1}),
                              layout(16, 90, {1, 1, 2, 3}, Home::host)}) {
    EXPECT_EQ(answer(other), alone) << other.tile_tokens << " on " << other.mesh.devices();
  }
}

// Each turn changes one token of the history, and the bookmark is 32 tokens before a prompt's end.
// One answer is abandoned before its bookmark, and one after.
TEST_F(Generation, AStateGoesOnFromItsEndOrItsBookmarkOrStartsAgain) {
  struct Turn {
    int64_t length;
    int64_t changed;
    int64_t fed;
    int64_t abandoned_after = 0;  // steps of 7 tokens
  };
  const std::vector<Turn> turns{{50, 0, 50},     {90, 48, 72},   {80, 58, 22},    {85, 59, 27},
                                {100, 70, 42},   {120, 67, 120}, {120, 0, 14, 2}, {70, 10, 70},
                                {99, 60, 36, 6}, {99, 70, 32},   {15, 0, 15}};
  model_ = tiny_hybrid(false);
  const Batch long_text{{120}, model_.config.vocabulary};
  const Sample text = long_text.samples().front();
  const auto answer_to = [](Batcher& batcher, std::span<const int32_t> prompt) {
    EXPECT_TRUE(batcher.admit(0, prompt, std::ssize(prompt) + new_tokens));
    std::vector<int32_t> answer;
    while (!batcher.is_idle()) {
      for (const Batcher::Token& token : batcher.step(false).tokens) answer.push_back(token.id);
    }
    return answer;
  };
  on_every_rank(layout(7, 130, {1, 1, 1, 2}), [&](Batcher& batcher, Rank /*rank*/) {
    std::vector<int32_t> ids{text.ids, text.ids + text.length};
    for (const Turn& next : turns) {
      ids[next.changed] = (ids[next.changed] + 1) % 7;
      const std::span prompt = std::span{ids}.first(next.length);
      int64_t expected = batcher.fed_tokens() + next.fed;
      if (next.abandoned_after > 0) {
        ASSERT_TRUE(batcher.admit(0, prompt, next.length + 1));
        for (int64_t step = 0; step < next.abandoned_after; ++step) batcher.step(false);
        batcher.abandon_all();
      } else {
        const std::vector<int32_t> answer = answer_to(batcher, prompt);
        expected += std::ssize(answer) - 1;
        on_every_rank(layout(7, 130), [&](Batcher& afresh, Rank /*rank*/) {
          EXPECT_EQ(answer, answer_to(afresh, prompt)) << next.length;
        });
      }
      EXPECT_EQ(batcher.fed_tokens(), expected) << next.length;
    }
    ids[0] = (ids[0] + 1) % 7;
    turn(batcher, std::span{ids}.first(15));
    EXPECT_EQ(turn(batcher, std::span{ids}.first(20)).second, 5);
  });
}

// The two prompts go to two copies, of which only the first must go back.
TEST_F(Generation, ACopyOfTheModelGoesBackToItsBookmarkAlone) {
  model_ = tiny_hybrid(false);
  const Batch texts{{60, 60}, model_.config.vocabulary};
  const auto last_answers = [&](bool has_history) {
    Answers answers;
    on_every_rank(layout(7, 70, {2, 1, 1}), [&](Batcher& batcher, Rank rank) {
      const auto answer_both = [&](std::array<int64_t, 2> lengths, int64_t tokens) {
        Answers found;
        for (const int64_t number : {0, 1}) {
          const int32_t* ids = texts.samples()[number].ids;
          EXPECT_TRUE(
              batcher.admit(number, {ids, ids + lengths.at(number)}, lengths.at(number) + tokens));
        }
        while (!batcher.is_idle()) {
          for (const Batcher::Token& token : batcher.step(false).tokens)
            found[token.number].push_back(token.id);
        }
        return found;
      };
      if (has_history) answer_both({50, 50}, 1);
      const Answers found = answer_both({20, 51}, new_tokens);
      if (rank.index == 0) answers = found;
    });
    return answers;
  };
  EXPECT_EQ(last_answers(true), last_answers(false));
}

TEST_F(Generation, OnlyFullAttentionCachesGrowWithTheLength) {
  const auto bytes_a_token = [&] {
    const auto bytes = [&](int64_t cache) {
      return footprint_of(job_, layout(8, cache), {}).device.bytes();
    };
    return (bytes(2048) - bytes(1024)) / 1024;
  };
  const int64_t a_layer =
      2 * model_.config.layers[0].attention().key_width() * size_of(DType::float32);
  EXPECT_EQ(bytes_a_token(), 2 * a_layer);  // The other three slide.
  model_ = tiny_linked_model(false);
  EXPECT_EQ(bytes_a_token(), a_layer);  // Two full layers share one.
  model_ = tiny_hybrid(false);
  EXPECT_EQ(bytes_a_token(), a_layer);
}

TEST_F(Generation, ARollingCacheGoesOnFromItsEndOrStartsAgain) {
  model_ = tiny_linked_model(false);
  const Sample text = prompts_.samples().front();
  const auto afresh = [&](int64_t length) {
    int32_t token = 0;
    on_every_rank(layout(7, 50), [&](Batcher& batcher, Rank /*rank*/) {
      token = turn(batcher, {text.ids, text.ids + length}).first;
    });
    return token;
  };
  on_every_rank(layout(7, 50), [&](Batcher& batcher, Rank /*rank*/) {
    for (const auto& [length, fed] : std::vector<std::pair<int64_t, int64_t>>{
             {6, 6}, {3, 1}, {30, 27}, {30, 1}, {41, 11}, {40, 40}}) {
      EXPECT_EQ(turn(batcher, {text.ids, text.ids + length}), std::pair(afresh(length), fed));
    }
  });
}

TEST_F(Generation, FeedsOnlyWhatIsNewSinceTheLastTurn) {
  const Sample text = prompts_.samples().front();
  std::vector<int32_t> edited{text.ids, text.ids + text.length};
  edited[10] = (edited[10] + 1) % 7;
  int32_t afresh = 0;
  on_every_rank(layout(7, 50),
                [&](Batcher& batcher, Rank /*rank*/) { afresh = turn(batcher, edited).first; });
  on_every_rank(layout(7, 50), [&](Batcher& batcher, Rank /*rank*/) {
    EXPECT_EQ(turn(batcher, {text.ids, 30}).second, 30);
    EXPECT_EQ(turn(batcher, {text.ids, 41}).second, 11);
    EXPECT_EQ(turn(batcher, {text.ids, 41}).second, 1);
    EXPECT_EQ(turn(batcher, edited), std::pair(afresh, int64_t{31}));
  });
}

TEST_F(Generation, StopsOnAllRanksWhenOneIsAsked) {
  on_every_rank(layout(7, 50, {2, 1, 1, 2}), [&](Batcher& batcher, Rank rank) {
    ASSERT_TRUE(batcher.admit(0, {prompts_.samples().front().ids, 41}, 50));
    EXPECT_FALSE(batcher.step(false).stopped);
    EXPECT_TRUE(batcher.step(rank.index == 2).stopped);
  });
}

// NaN in a weight makes every logit NaN.
TEST_F(Generation, RefusesLogitsThatAreNotNumbers) {
  const Layout alone = layout(7, 50);
  const auto cpu = make_cpu_backend(1);
  Device device{*cpu, footprint_of(job_, alone, cpu->traits()).bytes()};
  ModelRunner runner{device, job_, alone};
  randomise(runner.weights());
  WeightBank& norm = runner.weights().final_norm();
  device.kernels().fill(norm.frozen().held(0, norm.stages().front().weights().front()).home, NAN);
  Batcher batcher{runner.start_generating(job_, alone), {sampling_}};
  ASSERT_TRUE(batcher.admit(0, {prompts_.samples().front().ids, 5}, 50));
  EXPECT_THROW(batcher.step(false), Error);
}

// Of four tokens with these chances, how often each is drawn. The middle two have been seen.
std::vector<double> shares_under(const Sampling& sampling) {
  constexpr int draws = 4000;
  std::vector<double> shares(4);
  const std::array logits{std::log(0.15F), std::log(0.5F), std::log(0.05F), std::log(0.3F)};
  const std::array<int32_t, 3> so_far{1, 2, 1};
  std::vector<Feed> feeds(draws, {.ids = so_far.data(), .positions = {2, 3}, .predicts = true});
  for (int draw = 0; draw < draws; ++draw) feeds[draw].draw_key = derive(1, draw);

  const auto cpu = make_cpu_backend(1);
  Device device{*cpu, {.device = 64 << 20, .host = 64 << 20}};
  Sampler sampler{device, draws, std::ssize(logits)};
  const Tensor rows = device.arena(Space::device)
                          .take(Part::scratch, "logits", DType::float32, draws, std::ssize(logits));
  for (int draw = 0; draw < draws; ++draw) std::ranges::copy(logits, rows.row<float>(draw));
  sampler.choose(rows, feeds, sampling);
  device.finish();
  for (const int32_t token : sampler.chosen()) shares.at(token) += 1.0 / draws;
  return shares;
}

TEST(Sampling, DrawsByTheChancesOfTheTokensThatItKeeps) {
  const std::vector<std::pair<Sampling, std::vector<double>>> cases{
      {{}, {0, 1, 0, 0}},
      {{.temperature = 1}, {0.15, 0.5, 0.05, 0.3}},
      {{.temperature = 0.5}, {0.0616, 0.6849, 0.0068, 0.2466}},
      {{.temperature = 1, .top_k = 2}, {0, 0.625, 0, 0.375}},
      {{.temperature = 1, .top_p = 0.81}, {0.158, 0.526, 0, 0.316}},
      {{.temperature = 1, .top_k = 3, .top_p = 0.81}, {0, 0.625, 0, 0.375}},
      {{.temperature = 1, .top_p = 1e-30}, {0, 1, 0, 0}},
      {{.repetition_penalty = 2}, {0, 0, 0, 1}},
      {{.repetition_penalty = 2, .temperature = 1}, {0.2135, 0.3559, 0.0036, 0.4270}},
      {{.temperature = 1, .min_p = 0.5}, {0, 0.625, 0, 0.375}}};
  for (const auto& [sampling, expected] : cases) {
    const std::vector<double> shares = shares_under(sampling);
    for (size_t token = 0; token < shares.size(); ++token) {
      EXPECT_NEAR(shares[token], expected[token], expected[token] == 0 ? 0 : 0.03);  // 4 deviations
    }
  }
}

}  // namespace

}  // namespace longtune
