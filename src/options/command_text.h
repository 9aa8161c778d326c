#pragma once

#include "options/options.h"
#include "plan/hardware.h"

namespace longtune {

// The command that runs what was planned. Capitals stand for what the plan was not told, such as
// the model behind a lone config.
std::string command_to_run(const Options& options, DeviceCount device_count, bool has_model);

// The command that prints its plan.
std::string command_to_plan(const Options& options);

}  // namespace longtune
