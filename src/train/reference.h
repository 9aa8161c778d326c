#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/file.h"

namespace longtune {

// A file of DPO's reference: 8 bytes that name the format, a 64-bit key for the run's start, and a
// float64 for each sample, all little-endian. It may end early, and grows as the pass goes on.
struct Reference {
  uint64_t start = 0;
  std::vector<double> surprisals;
};

// None if the file is missing or of another kind.
std::optional<Reference> read_reference(const Path& path);
void write_reference(const Path& path, const Reference& reference);
void append_to_reference(const Path& path, std::span<const double> surprisals);

}  // namespace longtune
