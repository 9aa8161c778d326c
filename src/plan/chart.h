#pragma once

#include <string>

#include "plan/search.h"

namespace longtune {

// An SVG picture of the longest sample against the number of such devices, up to the request's
// number or to 8. The title may be any text.
std::string scaling_chart(const PlanRequest& request, std::string_view title);

}  // namespace longtune
