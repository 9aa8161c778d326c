#pragma once

#include "inputs/model_source.h"
#include "plan/planner.h"
#include "session/backends.h"

namespace longtune {

// A rank's device, from when a command first needs it until the command ends. What is free is
// measured once, so every stage of the command plans for the same machine.
class RankContext {
 public:
  RankContext(const Services& services, Network& network)
      : services_(services), network_(network) {}

  const Services& services() const { return services_; }
  Reporter& reporter() const { return services_.reporter; }
  HostCollectives collectives() const { return HostCollectives{network_}; }

  // Within the budgets, and the same on all ranks, which call this together.
  const Hardware& hardware(const Settings& settings);

  // Later stages take their model from this one, even if its folder is gone by then.
  void hold(ModelSource& source) {
    source.hold_model();
    held_.emplace(source);
  }
  ModelSource source_for(const Settings& settings) const {
    return held_ ? held_->for_stage(settings) : ModelSource{settings, services_};
  }

  // Takes the memory of a plan for that hardware. One such device lives at a time.
  std::unique_ptr<Device> take_memory(const Settings& settings, const Plan& plan);

  // Every rank's peaks, as run.json has them.
  Json measured(const Device& device) const;

 private:
  Services services_;
  Network& network_;
  std::unique_ptr<Backend> backend_;
  Hardware hardware_;
  std::optional<ModelSource> held_;
};

}  // namespace longtune
