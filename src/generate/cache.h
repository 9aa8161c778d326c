#pragma once

#include "model/architecture.h"

namespace longtune {

// Some tokens of one sequence, which go through the model in one step.
struct Feed {
  const int32_t* ids = nullptr;  // of the whole sequence; null in a rehearsal
  Span positions;
  int64_t first_row = 0;  // of the sequence in the cache, where its tokens lie in order
  bool predicts = false;  // whether the logits after its last token are wanted
};

// The keys and values of the sequences that are being answered, for a rank's layers and heads.
class KeyValueCache {
 public:
  KeyValueCache(Device& device, const Architecture& model, DType dtype, int64_t tokens);

  // As CachedAttention. The pass's one tile holds the feeds' tokens, those of single ones first.
  void attend(const Pass& pass, std::span<const Feed> feeds, int64_t layer, Tensor out,
              Heads heads) const;

 private:
  // `cached` are the rows of the feed's own sequence.
  void attend_prompt(const Pass& pass, Span positions, Window window, Tensor out,
                     AttentionInputs cached) const;

  const ModelConfig& config_;
  int64_t tokens_;
  Tensor keys_values_;  // one layer after another
};

}  // namespace longtune
