#pragma once

#include "options/options.h"

namespace longtune {

// The defaults that come with another tool's spellings, as they could be typed.
struct Dialect {
  std::string_view tool;
  std::vector<std::pair<std::string_view, std::string>> defaults;
};

// Those that the given options speak.
std::vector<Dialect> dialects_of(const Options& options);

}  // namespace longtune
