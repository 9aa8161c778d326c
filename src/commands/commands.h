#pragma once

#include "backend/network.h"
#include "session/checkup.h"

namespace longtune {

// Each returns the command's result. Those with a network run on every rank.
Json train(const Options& options, Front& front, Network& network);
Json spin(const Options& options, Front& front, Network& network);
Json generate(const Options& options, Front& front, Network& network);
Json chat(const Options& options, Front& front, Network& network);
Json encode(const Options& options, Front& front, Network& network);
Json preview(const Options& options, Front& front);
Json plan_alone(const Options& options, Front& front);
Json doctor(const Options& options, const Checkup& checkup, Front& front);
Json merge(const Options& options, Front& front);
Json explain(const Options& options, Front& front);

}  // namespace longtune
