#pragma once

#include "core/file.h"

namespace longtune {

// Detects accidental damage almost surely, but not forgery. It is the sum of `derive(word, its
// index)` over the 64-bit words, with the last one padded with zeros.
uint64_t checksum_of(const File& file, int64_t offset, int64_t bytes);

}  // namespace longtune
