#pragma once

#include <span>
#include <vector>

#include "core/layout.h"
#include "core/span.h"
#include "format/token_store.h"

namespace longtune {

// Samples end to end, with no padding, that go through the layers together. Its tokens are cut into
// as few tiles as the layout allows, all of one size but the last.
class Row {
 public:
  Row(std::span<const Sample> samples, int64_t first_sample, int64_t first_token,
      int64_t tile_tokens);

  std::span<const Sample> samples() const { return samples_; }
  // Where the row lies among the samples and the tokens of its step.
  int64_t first_sample() const { return first_sample_; }
  Span tokens_in_step() const { return {first_token_, first_token_ + tokens()}; }

  int64_t tokens() const { return boundaries_.back(); }
  // Sample s is the tokens [boundaries[s], boundaries[s + 1]).
  std::span<const int64_t> boundaries() const { return boundaries_; }

  int64_t tiles() const { return divide_up(tokens(), tile_tokens_); }
  int64_t tile_of(int64_t token) const { return token / tile_tokens_; }
  // Empty past the last tile.
  Span tile(int64_t index) const { return Span{0, tokens()}.part(index, tile_tokens_); }

 private:
  std::span<const Sample> samples_;
  int64_t first_sample_;
  int64_t first_token_;
  std::vector<int64_t> boundaries_{0};
  int64_t tile_tokens_;
};

// The samples of one step, in their order, in rows that the layout has room for.
std::vector<Row> cut_into_rows(std::span<const Sample> samples, const Layout& layout);

}  // namespace longtune
