#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "session/training_run.h"

namespace longtune {

Json train(const Settings& settings, const Services& services, Network& network) {
  RankContext rank{services, network};
  return run_training(rank, settings).report;
}

}  // namespace longtune
