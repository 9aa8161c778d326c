#pragma once

#include <string>

namespace longtune::stand_in {

// Notes a broken rule in the readings and on standard error.
void violate(const std::string& rule);

// For where the call must go on.
inline void expect(bool holds, const char* rule) {
  if (!holds) violate(rule);
}

// The same, and throws.
void require(bool holds, const char* rule);

}  // namespace longtune::stand_in
