#pragma once

#include "core/file.h"

namespace longtune {

// Tells damaged bytes from whole ones, all but surely. It is the sum of `derive(word, its index)`
// over the 64-bit words, the last filled up with zeros, and is no defence against a forger.
uint64_t checksum_of(const File& file, int64_t offset, int64_t bytes);

}  // namespace longtune
