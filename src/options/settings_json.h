#pragma once

#include "options/settings.h"

namespace longtune {

// From an object of options by name. Refuses all that are unknown or wrong in one message.
Settings read_settings(Call call, const Json& given);

// The options that the settings were read from, with each field that has changed since in its
// place.
Options current_options(const Settings& settings);

// These give current values by the options' names, for other programs and for records.

// Every option of every command, as a front gets them.
Json all_options(const Settings& settings);
// The options that the command takes.
Json own_options(const Settings& settings);
// The command's options that must be equal on all hosts. Paths, memory and threads may differ.
Json options_that_hosts_share(const Settings& settings);
// The command's options that change how answers are sampled.
Json sampling_options(const Settings& settings);

}  // namespace longtune
