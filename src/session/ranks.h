#pragma once

#include "backend/network.h"
#include "longtune/run.h"
#include "options/options.h"
#include "session/watchdog.h"

namespace longtune {

using RankCommand = Json(const Options&, Front&, Network&);

// Joins the other ranks, if there are any, and runs the command among them. If any rank fails, all
// throw the same error, and the front is told when another shows it.
Json run_on_this_rank(RankCommand& command, const Options& options, Front& front,
                      const std::optional<TimeLimit>& limit = {});

}  // namespace longtune
