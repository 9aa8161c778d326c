#pragma once

#include "backend/network.h"
#include "longtune/run.h"
#include "run/options.h"

namespace longtune {

// Each returns the command's result. Those with a network run on every rank.
Json sft(const Options& options, Front& front, Network& network);
Json plan_sft(const Options& options, Front& front);
Json doctor(const Options& options, Front& front);
Json merge(const Options& options, Front& front);

}  // namespace longtune
