#pragma once

#include "options/settings.h"
#include "plan/hardware.h"

namespace longtune {

// The command that runs what was planned. Words in capitals are placeholders for what the plan was
// not told, such as the model when it was given only a config.json.
std::string command_to_run(const Settings& settings, DeviceCount device_count, bool has_model);

// The `longtune plan` command for these settings.
std::string command_to_plan(const Settings& settings);

}  // namespace longtune
