#pragma once

#include <map>
#include <string>

namespace longtune {

// Means that are logged beside the loss, by their names in the log.
using Metrics = std::map<std::string, double>;

}  // namespace longtune
