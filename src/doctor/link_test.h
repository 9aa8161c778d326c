#pragma once

#include "backend/backend.h"
#include "backend/network.h"

namespace longtune {

// Bytes per second: the size of one rank's tensor, divided by the slowest rank's time.
struct LinkSpeeds {
  double ring = 0;
  double all_reduce = 0;
};

// Passes a tensor around the ring of all ranks and all-reduces one, with the code that training
// uses. A wrong value fails with Failure::machine. All ranks must call this together.
LinkSpeeds test_links(Backend& backend, Network& network);

}  // namespace longtune
