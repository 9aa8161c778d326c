#pragma once

#include <span>
#include <vector>

#include "backend/kernels.h"
#include "format/model_config.h"

namespace longtune {

// One call of the attention kernel, in tokens of the row.
struct Block {
  Span queries;
  Span keys;
  std::optional<int64_t> left;
  std::optional<int64_t> right;
  std::vector<int32_t> boundaries;

  Mask mask() const { return {left, right, boundaries}; }
};

// The earliest token that `query` sees. `boundaries` are those of the row's samples.
int64_t first_key(std::span<const int64_t> boundaries, int64_t query, Window window);

// The calls that make up causal attention from one tile to itself or to an earlier one. Each pair
// of a query and a key that it sees lies in exactly one, and no call has a query that sees nothing.
std::vector<Block> blocks_between(std::span<const int64_t> boundaries, Span queries, Span keys,
                                  Window window);

}  // namespace longtune
