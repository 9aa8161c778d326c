#pragma once

#include "session/rank_context.h"

namespace longtune {

// Trains by the options' objective, into their --output_dir. Returns the command's result.
Json train_at(RankContext& rank_context, const Settings& settings);

}  // namespace longtune
