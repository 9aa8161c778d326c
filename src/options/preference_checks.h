#pragma once

#include "options/settings.h"

namespace longtune {

// Refuses options that do not suit the chosen losses, and adds a note on any that they ignore.
// It is not part of reading the options, since a config file is also read by itself.
void check_preference_options(Settings& settings);

}  // namespace longtune
