#pragma once

#include <span>
#include <string>

#include "format/json.h"
#include "options/settings.h"
#include "plan/hardware.h"

namespace longtune {

// Sorts the words after the program's name into {"command", "config_files", "options"}, with the
// options' values still as text. If they ask for help or the version, gives {"text"} to print.
// Unknown options are passed on, to be refused together with those of the config files.
Json parse_command_line(std::span<const std::string> words);

// The command that runs what was planned. Words in capitals are placeholders for what the plan was
// not told, such as the model when it was given only a config.json.
std::string command_to_run(const Settings& settings, DeviceCount device_count, bool has_model);

// The `longtune plan` command for these settings.
std::string command_to_plan(const Settings& settings);

}  // namespace longtune
