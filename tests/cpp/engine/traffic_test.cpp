// What ranks send to each other, and to whom.

#include <gtest/gtest.h>

#include <set>

#include "backend/cpu/cpu_backend.h"
#include "engine/deferring.h"
#include "engine/threads.h"
#include "engine/tiny.h"

namespace longtune {
namespace {

// Of device tensors, which are all that a rehearsal sends.
struct Sent {
  double bytes = 0;
  std::set<int64_t> peers;
};

class MeteredNetwork final : public Network {
 public:
  MeteredNetwork(Wires& wires, Rank rank) : Network(rank), inner_(wires, rank) {}

  Ticket start(const Exchange& exchange) override {
    for (const auto& [peer, tensor] : exchange.sends) {
      if (tensor.space() != Space::device) continue;
      sent_.bytes += static_cast<double>(tensor.bytes());
      sent_.peers.insert(peer);
    }
    return inner_.start(exchange);
  }
  void wait(Ticket ticket) override { inner_.wait(ticket); }

  // Since the last call.
  Sent take_sent() { return std::exchange(sent_, {}); }

 private:
  WiredNetwork inner_;
  Sent sent_;
};

// The parameter says whether LoRA is trained.
class StepTraffic : public testing::TestWithParam<bool> {
 protected:
  static constexpr int64_t ranks = 4;
  static constexpr int64_t length = 9;

  struct Bytes {
    double sent = 0;
    double rehearsed = 0;
  };

  // Of the first rank's second step.
  Bytes bytes_with(int64_t replicated_layers, int64_t sequences_a_rank) const {
    const std::vector<int64_t> lengths(ranks * sequences_a_rank, length);
    const Batch batch{lengths, model_.config.vocabulary};
    const Job job{.model = model_, .workload = {.step_tokens = batch.tokens()}};
    const Layout layout{.tile_tokens = length,
                        .sequence_tokens = length,
                        .mesh = {.data = ranks},
                        .replicated_layers = replicated_layers};
    std::array<Sent, ranks> sent;
    Wires wires;
    on_threads(ranks, [&](Rank rank) {
      MeteredNetwork network{wires, rank};
      const auto read_meter = [&] { sent.at(rank.index) = network.take_sent(); };
      train(*make_cpu_backend(1), job, layout, batch, read_meter, network);
    });
    for (int64_t rank = 0; rank < ranks; ++rank)
      EXPECT_EQ(sent.at(rank).peers, std::set{(rank + 1) % ranks});
    const Tally step = rehearse(job, layout, {}, lengths, {0, ranks, 0, ranks}).step;
    return {.sent = sent[0].bytes,
            .rehearsed = step.overlapped.within_host + step.blocking.within_host};
  }

  Architecture model_ = tiny_model(GetParam() ? std::optional{tiny_lora()} : std::nullopt);
};

INSTANTIATE_TEST_SUITE_P(FullAndLora, StepTraffic, testing::Bool());

TEST_P(StepTraffic, OfReplicasIsTheTrainedWeightsAndTheirGradientsOnce) {
  int64_t values = 0;
  for (const auto stages :
       {model_.vocabulary_stages(), model_.layer_stages(), model_.final_norm_stage()}) {
    for (const ModelStage& stage : stages)
      values += round_up(stage.table().trained_values(), ranks * aligned_values);
  }
  const int64_t expected = 2 * size_of(DType::float32) * values * (ranks - 1) / ranks;
  for (const int64_t sequences : {1, 3}) {
    const Bytes bytes = bytes_with(model_.config.layer_count(), sequences);
    EXPECT_EQ(bytes.sent, expected);
    EXPECT_EQ(bytes.rehearsed, expected);
  }
}

// Where a pass turns round, the two layers in the slots are not gathered again. A rehearsal counts
// them anyway, so only the layers beyond those two are compared.
TEST_P(StepTraffic, OfEachFurtherShardedLayerIsAsRehearsed) {
  const Bytes fewer = bytes_with(2, 3);
  const Bytes more = bytes_with(1, 3);
  EXPECT_GT(more.sent, fewer.sent);
  EXPECT_EQ(more.sent - fewer.sent, more.rehearsed - fewer.rehearsed);
  EXPECT_LE(more.sent, more.rehearsed);
}

// Small integers, so that their sums are exact in bfloat16 too.
std::vector<double> multiples_of(int64_t factor, int64_t count) {
  std::vector<double> values(count);
  for (int64_t at = 0; at < count; ++at) values[at] = static_cast<double>(factor * (at % 5 - 2));
  return values;
}

TEST(AllReduce, OfALargeTensorIsRoundedOnceAndInFloat32GoesOnlyToTheNextRank) {
  constexpr int64_t ranks = 3;
  constexpr int64_t count = 1'000'003;
  static constexpr std::array factors{256, 1, 1};  // bfloat16 has 258, but not 257.
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    Wires wires;
    on_threads(ranks, [&](Rank rank) {
      const auto cpu = make_cpu_backend(1);
      Deferring backend{*cpu};
      MeteredNetwork metered{wires, rank};
      DeferringNetwork network{metered, backend};
      Device device{backend, {.device = 64 << 20, .host = 4 << 20}, network};
      const Tensor tensor = device.arena(Space::device).take(Part::scratch, "x", dtype, 1, count);
      std::vector<double> values = multiples_of(factors.at(rank.index), count);
      const Tensor on_host = Tensor::on_host(values.data(), DType::float64, 1, count);
      device.upload(tensor, on_host);
      sum_over(device, Groups{{.tensor = ranks}, rank.index}.tensor, tensor, count);
      device.download(on_host, tensor);
      EXPECT_TRUE(values == multiples_of(258, count));
      if (dtype == DType::bfloat16) return;
      EXPECT_EQ(metered.take_sent().peers, std::set{(rank.index + 1) % ranks});
    });
  }
}

// Of the 2 * ranks tiles, all but the first and the one after the zigzag's turn follow a tile of
// another rank.
TEST(RingTraffic, InASlidingLayerOnlyTheKeysThatAWindowSeesTravel) {
  constexpr int64_t ranks = 3;
  constexpr int64_t tile = 32;
  const auto bytes_with = [&](int64_t window) {
    const Architecture model =
        tiny_model({}, fmt::format(R"({{"sliding_window": {}, "max_window_layers": 0}})", window));
    const Batch batch{{2 * ranks * tile}, model.config.vocabulary};
    const Job job{.model = model, .workload = {.step_tokens = batch.tokens()}};
    const Layout layout{
        .tile_tokens = tile, .sequence_tokens = batch.tokens(), .mesh = {.context = ranks}};
    std::array<double, ranks> bytes{};
    Wires wires;
    on_threads(ranks, [&](Rank rank) {
      MeteredNetwork network{wires, rank};
      const auto read_meter = [&] { bytes.at(rank.index) = network.take_sent().bytes; };
      train(*make_cpu_backend(1), job, layout, batch, read_meter, network);
    });
    return std::reduce(bytes.begin(), bytes.end());
  };
  const ModelConfig config = tiny_model({}).config;
  const int64_t a_token = 2 * config.layers[0].attention().key_width() * size_of(DType::float32);
  constexpr int64_t trips = 3;  // forward, backward, and the gradients' way home
  EXPECT_EQ(bytes_with(8) - bytes_with(1),
            (2 * ranks - 2) * 7 * a_token * trips * config.layer_count());
}

}  // namespace
}  // namespace longtune
