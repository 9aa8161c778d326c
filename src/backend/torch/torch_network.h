#pragma once

#include <memory>
#include <string>

#include "backend/network.h"

namespace longtune {

// Both take the name under which a process group is registered with c10d.

// Device tensors go through the group's back end for CUDA, on the GPU `card`, if
// it has one. All others go through its back end for the CPU.
std::unique_ptr<Network> make_torch_network(const std::string& group, Rank rank, int card = 0);

// The group's store, on a connection of its own.
std::unique_ptr<SharedStore> make_torch_shared_store(const std::string& group);

}  // namespace longtune
