#pragma once

#include "objective/summaries.h"
#include "parallel/pass.h"

namespace longtune {

// A rank's packed sequences of one step. It writes their token tables and brings them to the
// device.
class StepSequences {
 public:
  using Visit =
      std::function<void(const PackedSequence&, Tiled tokens, std::span<const TileTargets>)>;

  // `columns` are those of a token table.
  StepSequences(Device& device, const Layout& layout, int64_t context_rank, int64_t step_tokens,
                int64_t columns);

  // Each listed token gets a term in `summaries`, if that has room for any.
  void begin(std::vector<PackedSequence> sequences, const TokenWriter& writer,
             Summaries& summaries);
  int64_t count() const { return std::ssize(entries_); }

  // A sequence may be visited again.
  void each(Span indices, const Visit& visit);

 private:
  struct Entry {
    PackedSequence sequence;
    int64_t kind;  // Neighbouring sequences of equally long samples do the same work.
    Span place;    // in the step's table
    std::vector<TileTargets> tile_targets;
  };

  void write_tokens(Entry& entry);
  Tiled place_tokens(Span place);

  Device& device_;
  int64_t context_rank_;
  Store step_table_;      // all tokens, on the host, so that no sequence waits for the one before
  Store sequence_table_;  // the current sequence's, on the device; empty if attention is offloaded
  std::vector<Entry> entries_;
  TokenWriter writer_{};
  Summaries* summaries_ = nullptr;
};

}  // namespace longtune
