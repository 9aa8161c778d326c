#pragma once

#include "options/settings.h"

namespace longtune {

// Each iteration of SPIN generates answers and then trains on them. These are the settings of the
// two stages, without the files that they read and write.
Settings generation_stage(const Settings& settings);
Settings training_stage(const Settings& settings, int64_t iteration);

}  // namespace longtune
