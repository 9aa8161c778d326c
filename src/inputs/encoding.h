#pragma once

#include "format/extras.h"
#include "options/settings.h"

namespace longtune {

// From the options, and where they are left out from what the model has `recorded`. The model's
// `names` choose the default template.
Encoding chosen_encoding(const EncoderSettings& settings, Encoding recorded,
                         std::span<const std::string> names);

}  // namespace longtune
