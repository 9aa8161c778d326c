#pragma once

#include <map>

#include "batch/packed_sequence.h"
#include "core/tensor.h"
#include "format/model_config.h"

namespace longtune {

// A view of what kernels need to know about each token of a tile. It is one int32 matrix, so that a
// tile of it travels as one piece. Ids and targets count within the tensor-parallel rank's
// own part of the vocabulary.
class TokenTable {
 public:
  enum Column : int64_t {
    id,
    learned_id,
    own_row,
    position,
    sample,
    trained_row,
    target,
    loss_weight,
    own_loss,
    usual_columns,
    // Only the tables of models with LongRoPE or per-layer embeddings have these two.
    length = usual_columns,
    whole_id,
    all_columns,
    // An encoder has no targets.
    term = target,
    pool_weight = loss_weight,
    // Generation has no targets and no dropout, so it reuses those columns.
    rolling_row = target,
    cache_row = sample,
    state_slot = own_loss
  };
  static constexpr int32_t skipped = -1;

  static int64_t columns_for(const ModelConfig& model);

  explicit TokenTable(Tensor table) : table_(table) {}

  int64_t rows() const { return table_.rows(); }
  Tensor ids() const { return column(id); }  // 0 for another rank's token
  // These two skip another rank's token, and the first the padding token too. If the embedding has
  // trained rows, the first instead gives each token's row among those, or the one after the last,
  // and the second skips the tokens that have one.
  Tensor learned_ids() const { return column(learned_id); }
  Tensor own_rows() const { return column(own_row); }
  Tensor whole_ids() const { return column(whole_id); }  // within the whole vocabulary
  Tensor lengths() const { return column(length); }      // of the sample
  Tensor positions() const { return column(position); }  // within the sample
  Tensor samples() const { return column(sample); }      // within the step

  Tensor cache_rows() const { return column(cache_row); }
  Tensor rolling_rows() const { return column(rolling_row); }
  Tensor state_slots() const { return column(state_slot); }
  Tensor terms() const { return column(term); }  // which of the tile's samples
  Tensor pool_weights() const { return column(pool_weight).as(DType::float32); }

  // The remaining columns list only the tile's trained tokens, from the top. An encoder's tile
  // lists the first token that it has of each sample.
  Tensor trained_rows() const { return column(trained_row); }
  Tensor targets() const { return column(target); }  // just past the rank's part, for another's
  Tensor loss_weights() const { return column(loss_weight).as(DType::float32); }
  Tensor own_losses() const { return column(own_loss); }  // list indices; skips another rank's

  TokenTable slice(Span rows) const { return TokenTable{table_.slice(rows)}; }

 private:
  Tensor column(Column index) const {
    return index < table_.columns() ? table_.slice_columns({index, index + 1}) : Tensor{};
  }

  Tensor table_;
};

// Writes the token tables of a step. Targets are shifted within their samples, wherever tiles end.
struct TokenWriter {
  struct Token {
    int32_t id;
    int64_t position;
    int64_t length;
    int64_t sample;
  };

  std::span<const Sample> step;
  float loss_weight;
  Span vocabulary;  // the rank's part
  int32_t padding_token;
  std::optional<Pooling> pooling;
  const std::map<int32_t, int32_t>* row_of_token = nullptr;  // the embedding's trained rows

  // Fills the host tensor `table` for these tokens of the sequence. Returns how many it lists.
  int64_t write(Tensor table, const PackedSequence& sequence, Span tile) const;
  // Writes one token's row of the table, except the columns that list trained tokens.
  void write_token(Tensor table, int32_t at, const Token& token) const;
};

}  // namespace longtune
