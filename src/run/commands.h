#pragma once

#include "longtune/run.h"
#include "run/options.h"

namespace longtune {

// Each returns the command's result.
Json sft(const Options& options, Front& front);
Json plan_sft(const Options& options, Front& front);
Json doctor(const Options& options, Front& front);
Json merge(const Options& options, Front& front);

}  // namespace longtune
