#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace longtune {

// What a resumable output was made from: each part under the name that messages give it, with its
// value or its fingerprint. It is stored in a checkpoint, in spin.json, and beside a file of
// answers.
using Provenance = std::map<std::string, std::string>;

// The value of a part that is known only by its fingerprint.
std::string fingerprint_text(uint64_t fingerprint);

// The parts that both have, with different values. A part that only one has is no change: an
// earlier release did not record it, or it cannot be read now.
std::vector<std::string> changed_parts(const Provenance& earlier, const Provenance& now);

}  // namespace longtune
