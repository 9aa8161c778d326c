#pragma once

#include "options/options.h"

namespace longtune {

// The options of the two stages of one of SPIN's iterations, but for their files.
Options training_stage(const Options& options, int64_t iteration);
Options generation_stage(const Options& options);

}  // namespace longtune
