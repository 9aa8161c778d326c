#pragma once

#include "backend/network.h"
#include "session/checkup.h"

namespace longtune {

// Each returns the command's result. Those with a network run on every rank.
Json train(const Settings& settings, const Services& services, Network& network);
Json spin(const Settings& settings, const Services& services, Network& network);
Json generate(const Settings& settings, const Services& services, Network& network);
Json chat(const Settings& settings, const Services& services, Network& network);
Json encode(const Settings& settings, const Services& services, Network& network);
Json preview(const Settings& settings, const Services& services);
Json plan_alone(const Settings& settings, const Services& services);
Json doctor(const Settings& settings, const Checkup& checkup, const Services& services);
Json merge(const Settings& settings, const Services& services);
Json explain(const ExplainSettings& settings, const Services& services);

}  // namespace longtune
