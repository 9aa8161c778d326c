#pragma once

#include "format/adapter.h"
#include "options/settings.h"

namespace longtune {

Lora chosen_lora(const LoraSettings& settings, const LoraSites& sites);

// An adapter that is trained further keeps its shape and scale, and may change its dropout.
void reconcile(Lora& stored, const LoraSettings& settings, const LoraSites& sites);

}  // namespace longtune
