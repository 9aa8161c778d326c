#pragma once

#include <span>
#include <vector>

#include "backend/kernels.h"
#include "format/model_config.h"

namespace longtune {

// One call of the attention kernel. Its spans count tokens of the packed sequence.
struct Block {
  Span queries;
  Span keys;
  std::optional<int64_t> left;
  std::optional<int64_t> right;
  std::vector<int32_t> boundaries;

  Mask mask() const { return {left, right, boundaries}; }
};

// Which tokens of its own sample a query sees.
struct Reach {
  Window window;
  bool bidirectional = false;
};

// Attention's mask over a packed sequence, described by spans of its tokens.
struct PackedMask {
  std::span<const int64_t> boundaries;  // of the sequence's samples
  Reach reach;

  Span sample_around(int64_t token) const;

  // The tokens that any of these queries sees.
  Span seen_by(Span queries) const;

  // The calls that make up attention from one tile to itself or to another. Each visible pair of a
  // query and a key lies in exactly one call, and every query of a call sees some key.
  std::vector<Block> blocks_between(Span queries, Span keys) const;
};

}  // namespace longtune
