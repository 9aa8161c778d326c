#pragma once

#include "format/adapter.h"
#include "format/extras.h"
#include "options/settings.h"

namespace longtune {

Lora chosen_lora(const LoraSettings& settings, const LoraSites& sites);

// An adapter that is trained further keeps its shape and scale, and may change its dropout.
void reconcile(Lora& stored, const LoraSettings& settings, const LoraSites& sites);

// From the options, and where they are left out from what the model has `recorded`. The model's
// `names` choose the default template.
Encoding chosen_encoding(const EncoderSettings& settings, Encoding recorded,
                         std::span<const std::string> names);

}  // namespace longtune
