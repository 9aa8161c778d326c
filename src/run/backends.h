#pragma once

#include <memory>

#include "backend/backend.h"
#include "longtune/run.h"
#include "plan/hardware.h"
#include "run/options.h"

namespace longtune {

// The back end that the options ask for.
std::unique_ptr<Backend> open_backend(const Options& options, Front& front);

// This machine as that back end sees it, within --device_memory and --host_memory.
Hardware chosen_hardware(const Options& options, const Backend& backend);

}  // namespace longtune
