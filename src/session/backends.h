#pragma once

#include <memory>

#include "backend/trial/self_test.h"
#include "front/services.h"
#include "options/settings.h"
#include "plan/hardware.h"

namespace longtune {

std::unique_ptr<Backend> open_untested(const MachineSettings& machine, const Services& services);

// The back end that the options ask for. A GPU is warmed up, and has passed the self-test: now, or
// before with the same driver and PyTorch.
std::unique_ptr<Backend> open_backend(const MachineSettings& machine, const Services& services);

// The same, but the self-test always runs, whatever was recorded. Returns the findings that were
// cured by falling back to plain kernels. Any other finding fails as the machine's fault.
std::pair<std::unique_ptr<Backend>, std::vector<Finding>> open_and_test(
    const MachineSettings& machine, const Services& services);

// This machine as that back end sees it. All ranks call this together.
Hardware this_hardware(const Settings& settings, Backend& backend, Network& network = no_network());

// Where offloaded data goes. The folder may not exist yet.
Path offload_folder(const Settings& settings);

}  // namespace longtune
