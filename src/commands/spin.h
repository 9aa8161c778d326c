#pragma once

#include "options/settings.h"

namespace longtune {

// The settings of the two stages of one of SPIN's iterations, but for their files.
Settings training_stage(const Settings& settings, int64_t iteration);
Settings generation_stage(const Settings& settings);

}  // namespace longtune
