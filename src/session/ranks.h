#pragma once

#include "backend/network.h"
#include "front/services.h"
#include "options/settings.h"
#include "session/watchdog.h"

namespace longtune {

using RankCommand = Json(const Settings&, const Services&, Network&);

// Joins the other ranks, if there are any, and runs the command among them. If any rank fails, all
// throw the same error, and the front is told when another shows it.
Json run_on_this_rank(RankCommand& command, const Settings& settings, const Services& services,
                      const std::optional<TimeLimit>& limit = {});

}  // namespace longtune
