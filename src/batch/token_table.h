#pragma once

#include "batch/row.h"
#include "core/tensor.h"

namespace longtune {

// A view of what kernels need to know about each token of a tile. It is one int32 matrix, so that a
// tile of it travels as one piece.
class TokenTable {
 public:
  enum Column : int64_t { id, position, sample, trained_row, target, loss_weight, columns };

  explicit TokenTable(Tensor table) : table_(table) {}

  int64_t rows() const { return table_.rows(); }
  Tensor ids() const { return column(id); }
  Tensor positions() const { return column(position); }  // within the sample
  Tensor samples() const { return column(sample); }      // within the step

  // These three list only the tile's trained tokens, from the top.
  Tensor trained_rows() const { return column(trained_row); }
  Tensor targets() const { return column(target); }
  Tensor loss_weights() const { return column(loss_weight).as(DType::float32); }

  TokenTable slice(Span rows) const { return TokenTable{table_.slice(rows)}; }

 private:
  Tensor column(Column index) const { return table_.slice_columns({index, index + 1}); }

  Tensor table_;
};

// Fills the host tensor `table` for all tiles of a row, and returns how many trained tokens each
// has. Targets are shifted here, within their samples, before anything is split.
std::vector<int64_t> write_token_table(Tensor table, const Row& row, float loss_weight);

}  // namespace longtune
