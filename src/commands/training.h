#pragma once

#include "session/station.h"

namespace longtune {

// Trains by the options' objective, into their --output_dir. Returns the command's result.
Json train_at(Station& station, const Options& options);

}  // namespace longtune
