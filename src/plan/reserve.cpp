#include "plan/reserve.h"

#include "objective/next_token.h"

namespace longtune {
namespace {

StepSizes step_sizes(const Architecture& model, const KernelShapes& shapes, const Layout& layout) {
  const int64_t vocabulary = model.config.vocabulary;
  int64_t trained = 0;  // in the largest stage
  for (const auto stages : {model.vocabulary_stages(), model.layer_stages()}) {
    for (const ModelStage& stage : stages)
      trained = std::max(trained, stage.table().trained_values());
  }
  // One matmul has up to three projections, each no wider than the input of another.
  const int64_t widest_output = std::max(vocabulary, 3 * shapes.widest_input);
  return {.shapes = shapes,
          .tile_tokens = layout.tile_tokens,
          .learns = layout.learns(),
          .logits = tokens_scored_at_once(layout, vocabulary) * vocabulary,
          .optimized_values = std::min(trained, chunk_values),
          .weight_values = widest_output * model.config.hidden};
}

}  // namespace

Reserve reserve_for(const Architecture& model, const KernelShapes& shapes, const Layout& layout,
                    const Hardware& hardware, int64_t host_arena_bytes) {
  // PyTorch's allocator rounds blocks up, and keeps small ones in segments of their own.
  constexpr int64_t allocator_bytes = 32 << 20;
  const int64_t temporaries = hardware.traits.temporary_bytes(step_sizes(model, shapes, layout));
  if (hardware.is_cpu()) {
    return {.temporaries = temporaries, .host = hardware.host_reserve_bytes + temporaries};
  }
  // The card's page tables map pinned memory, at 8 bytes for a page of 4 KiB.
  const int64_t page_tables = round_up(host_arena_bytes / 512, 2 << 20);
  return {.temporaries = temporaries,
          .device = hardware.device_reserve_bytes + temporaries + allocator_bytes + page_tables,
          .host = hardware.host_reserve_bytes};
}

Reserve reserve_for(const Job& job, const KernelShapes& shapes, const Layout& layout,
                    const Hardware& hardware, int64_t host_arena_bytes) {
  // Its ids and log-probabilities, the lists that reward functions get, and a copy while saving.
  constexpr int64_t bytes_a_token_of_a_round = 160;
  const Workload& workload = job.workload;
  Reserve reserve = reserve_for(job.model, shapes, layout, hardware, host_arena_bytes);
  if (!workload.rounds) return reserve;
  Layout forward_only = layout;
  forward_only.keep = Keep::nothing;
  const Reserve generating =
      reserve_for(job.model, shapes, forward_only, hardware, host_arena_bytes);
  if (generating.temporaries > reserve.temporaries) reserve = generating;
  reserve.host += bytes_a_token_of_a_round * workload.rounds->answers * workload.length;
  return reserve;
}

}  // namespace longtune
