#pragma once

#include "format/extras.h"
#include "options/settings.h"

namespace longtune {

// The options, and where they are silent what is `recorded`. A model may have several `names`.
Encoding chosen_encoding(const EncoderSettings& settings, Encoding recorded,
                         std::span<const std::string> names);

}  // namespace longtune
