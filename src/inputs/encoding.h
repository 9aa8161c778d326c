#pragma once

#include "format/extras.h"
#include "options/options.h"

namespace longtune {

// Whether the job pools its samples into vectors, and whether it masks them.
bool pools(const Options& options);
bool masks(const Options& options);

// The options, and where they are silent what is `recorded`. A model may have several `names`.
Encoding chosen_encoding(const Options& options, Encoding recorded,
                         std::span<const std::string> names);

}  // namespace longtune
