#pragma once

#include <optional>
#include <vector>

#include "model/architecture.h"

namespace longtune {

// The memory in which a rank's layers cache the sequences that are being answered. A layer has a
// row for each token of all sequences, or, if that is less, for one sliding window of each.
class Cache {
 public:
  struct Size {
    int64_t tokens;  // of all sequences together
    int64_t windows;
  };

  // `own` is this rank's partition of the `whole` model.
  Cache(Device& device, const Architecture& whole, const Architecture& own, DType dtype, Size size);

  std::span<const LayerCache> layers() const { return layers_; }
  // The window of the layers whose caches roll, if the model has any. All ranks agree on it.
  Window rolling_window() const { return rolling_window_; }
  // The rows of a rolling cache, and those of them that a sequence of this length takes. Both are 0
  // if no cache rolls.
  int64_t rolling_rows() const { return rolling_window_.value_or(0) * size_.windows; }
  int64_t rolling_rows_for(int64_t length) const {
    return std::min(length, rolling_window_.value_or(0));
  }
  int64_t most_sequences_of(int64_t length) const;

 private:
  Size size_;
  Window rolling_window_;
  std::vector<LayerCache> layers_;
};

}  // namespace longtune
