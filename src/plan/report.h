#pragma once

#include "plan/planner.h"

namespace longtune {

Json plan_json(const Plan& plan, const Architecture& model);

// For a person: where the memory goes, as a bar chart, and the layout.
std::string plan_text(const Plan& plan, const Architecture& model);

}  // namespace longtune
