#pragma once

#include <string>

#include "plan/planner.h"
#include "plan/search.h"

namespace longtune {

Json plan_json(const Plan& plan, const Architecture& model);

// For a person: where the memory goes, as a bar chart, and the layout.
std::string plan_text(const Plan& plan, const Architecture& model);

// An SVG picture of the longest sample against the number of such devices, up to the request's
// number or to 8. The title may be any text.
std::string scaling_chart(const PlanRequest& request, std::string_view title);

}  // namespace longtune
