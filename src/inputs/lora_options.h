#pragma once

#include "format/adapter.h"
#include "options/options.h"

namespace longtune {

Lora chosen_lora(const Options& options);

// An adapter that is trained further keeps its shape and scale, and may change its dropout.
void reconcile(Lora& stored, const Options& options);

}  // namespace longtune
