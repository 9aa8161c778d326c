#pragma once

#include <string_view>
#include <thread>

#include "stand_in/device_memory.h"
#include "stand_in/pinned_memory.h"
#include "stand_in/stand_in.h"
#include "stand_in/streams.h"

namespace longtune::stand_in {

// What the driver and the operators share.
struct Gpu {
  Settings settings;
  Readings readings;
  bool initialised = false;
  std::thread::id context_thread;  // where the context is current
  DeviceMemory memory;
  PinnedMemory pinned;
  Streams streams;
};

Gpu& gpu();

bool is_broken(std::string_view kernel);

}  // namespace longtune::stand_in
