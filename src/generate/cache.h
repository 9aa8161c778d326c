#pragma once

#include <optional>
#include <vector>

#include "model/architecture.h"

namespace longtune {

// The memory in which a rank's layers cache the sequences that are being answered. A layer has a
// row for each token of all sequences, or, if that is less, for one sliding window of each. A
// recurrent layer has a state for each sequence instead, in a slot.
class Cache {
 public:
  struct Size {
    int64_t tokens;   // of all sequences together
    int64_t windows;  // and slots
    bool bookmarks_windows = false;
  };
  // Where a sequence begins in each kind of cache.
  struct Place {
    int64_t row = 0;
    int64_t rolling_row = 0;
    int64_t slot = 0;
  };

  // `own` is this rank's partition of the `whole` model, of which it caches `layers`.
  Cache(Device& device, const Architecture& whole, const Architecture& own, Span layers,
        const Precision& precision, Size size);

  std::span<const LayerCache> layers() const { return layers_; }
  // The window of the layers whose caches roll, if the model has any. All ranks agree on it.
  Window rolling_window() const { return rolling_window_; }
  // The rows of a rolling cache, and those of them that a sequence of this length takes. Both are 0
  // if no cache rolls.
  int64_t rolling_rows() const { return rolling_window_.value_or(0) * size_.windows; }
  int64_t rolling_rows_for(int64_t length) const {
    return std::min(length, rolling_window_.value_or(0));
  }
  // 0 unless the model has recurrent layers, on any rank.
  int64_t slots() const { return slots_; }
  int64_t most_sequences_of(int64_t length) const;

  // The two parts of copying a sequence of so many tokens: the rows that its later tokens leave as
  // they are, and the windows and states that they overwrite.
  void copy_lasting(Place to, Place from, int64_t tokens) const;
  void copy_passing(Place to, Place from, int64_t tokens) const;
  void copy_states(Place to, Place from) const;

  // A state cannot go back to an earlier token. So there is room for one more, the bookmark, and
  // if the size says so for one more window.
  Place bookmark() const { return {.rolling_row = rolling_rows(), .slot = slots_}; }
  bool bookmarks_windows() const { return size_.bookmarks_windows; }

 private:
  void copy_rows(Tensor matrix, int64_t to, int64_t from, int64_t count) const;

  Kernels& kernels_;
  Size size_;
  Window rolling_window_;
  int64_t slots_;
  std::vector<LayerCache> layers_;
};

}  // namespace longtune
