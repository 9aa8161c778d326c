#pragma once

#include "options/settings.h"
#include "plan/hardware.h"

namespace longtune {

// The command that runs what was planned. Capitals stand for what the plan was not told, such as
// the model behind a lone config.
std::string command_to_run(const Settings& settings, DeviceCount device_count, bool has_model);

// The command that prints its plan.
std::string command_to_plan(const Settings& settings);

}  // namespace longtune
