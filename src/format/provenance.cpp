#include "format/provenance.h"

#include <fmt/format.h>

namespace longtune {

std::string fingerprint_text(uint64_t fingerprint) {
  return fmt::format("fingerprint {:016x}", fingerprint);
}

std::vector<std::string> changed_parts(const Provenance& earlier, const Provenance& now) {
  std::vector<std::string> parts;
  for (const auto& [part, value] : now) {
    if (earlier.contains(part) && earlier.at(part) != value) parts.push_back(part);
  }
  return parts;
}

}  // namespace longtune
