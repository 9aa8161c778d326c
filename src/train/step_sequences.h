#pragma once

#include "objective/summaries.h"
#include "parallel/pass.h"

namespace longtune {

// A rank's rows of one step, and their tokens' way to the device.
class StepSequences {
 public:
  using Visit =
      std::function<void(const PackedSequence&, Tiled tokens, std::span<const TileTargets>)>;

  // `place` is the rank's on the context axis.
  StepSequences(Device& device, const Layout& layout, int64_t place, int64_t step_tokens);

  // Each listed token gets a term in `summaries`, if that has room for any.
  void begin(std::vector<PackedSequence> rows, const TokenWriter& writer, Summaries& summaries);
  int64_t count() const { return std::ssize(rows_); }

  // A row may be visited again.
  void each(Span rows, const Visit& visit);

 private:
  struct Entry {
    PackedSequence row;
    int64_t kind;  // Neighbouring rows of equally long samples do the same work.
    Span place;    // in the step's table
    std::vector<TileTargets> tile_targets;
  };

  void write_tokens(Entry& entry);
  Tiled place_tokens(Span place);

  Device& device_;
  int64_t place_;
  Store step_table_;  // all rows' tokens on the host, so that no row waits for the one before
  Store row_table_;   // the current row's on the device, unless the working set lives elsewhere
  std::vector<Entry> rows_;
  TokenWriter writer_{};
  Summaries* summaries_ = nullptr;
};

}  // namespace longtune
