#pragma once

#include <optional>
#include <vector>

#include "backend/moment_blocks.h"
#include "model/architecture.h"
#include "model/weight_bank.h"

// Where a rank keeps the moments of its shard of a stage.
namespace longtune {

// One moment is the mean of the squared gradients. A second is the mean of the gradients.
constexpr int moments_kept_by(OptimizerKind optimizer) {
  return optimizer == OptimizerKind::sgd ? 0 : optimizer == OptimizerKind::rmsprop ? 1 : 2;
}

// Whether adamw_8bit keeps a weight's moments in 8 bits. Small weights keep float32, as in
// bitsandbytes. So do embeddings, as in Transformers: a rare token's tiny moments would share
// a block with a common token's, and a square that is rounded to zero makes the next step huge.
bool has_coded_moments(const Architecture& model, const ModelStage& stage, const Weight& weight);

// What the moments of a whole model take in a checkpoint.
int64_t stored_moment_bytes(const Architecture& model, OptimizerKind optimizer);

// Values that are updated together. Rows count from the start of the stage's part of a store.
struct MomentChunk {
  Span values;  // within the stage
  bool decays = false;
  int64_t row = 0;  // among the wide moments, or among the codes

  // With adamw_8bit a chunk lies within one weight, and ends where a block or the shard does.
  const Weight* weight = nullptr;
  BlockEdges edges = {};
  // If its moments are codes.
  std::optional<int64_t> scale_row = {};
  // If other ranks may have values of its blocks.
  std::optional<int64_t> peak_row = {};
  int64_t first_stage_block = 0;  // among the blocks of all the stage's whole weights
};

// The rows that a stage takes in each store. They are the same on all ranks, as one plan serves
// them all.
struct MomentRows {
  int64_t wide = 0;
  int64_t codes = 0;
  int64_t scales = 0;
  int64_t peaks = 0;
};

struct StageMoments {
  std::vector<MomentChunk> chunks;
  MomentRows rows;
  int64_t blocks = 0;  // of all its whole weights that have codes
};

// For adamw_8bit. A chunk with peaks has at most `chunk_values`, and so has any if `cuts_all`.
StageMoments coded_layout_of(const Architecture& model, const WeightBank& bank, int64_t stage,
                             bool cuts_all);

}  // namespace longtune
