#include "generate/bystander.h"

namespace longtune {
namespace {

void join_gather(WeightBank& bank, Stage stage) {
  if (bank.trained_sharding().group().alone()) return;
  bank.acquire(stage, Direction::forward, {.unpacking = Unpacking::none});
}

}  // namespace

void Bystander::pass_embedding() const {
  for (int64_t stage = 0; stage < weights_.model().embedding_stages(); ++stage)
    join_gather(weights_.vocabulary(), {stage});
}

void Bystander::pass_layers(Span layers) const {
  WeightBank& bank = weights_.layers();
  const auto kind = [&](int64_t layer) { return bank.kind_of(layer); };
  weights_.device().repeat_scattered(layers, kind, [&](int64_t layer) {
    Stage stage{layer};
    if (layer + 1 < std::ssize(bank.stages())) stage.next = layer + 1;
    join_gather(bank, stage);
  });
}

void Bystander::pass_head() const {
  join_gather(weights_.final_norm(), {0});
  join_gather(weights_.vocabulary(), {weights_.model().head_stage()});
}

}  // namespace longtune
