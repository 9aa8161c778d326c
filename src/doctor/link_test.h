#pragma once

#include "backend/backend.h"
#include "backend/network.h"

namespace longtune {

// In bytes of one rank's tensor a second, on the slowest rank.
struct LinkSpeeds {
  double ring = 0;
  double all_reduce = 0;
};

// Passes a tensor round the ring of all ranks, and sums one over them, as training does. Fails as
// the machine's fault if a value is wrong. All ranks call this together.
LinkSpeeds test_links(Backend& backend, Network& network);

}  // namespace longtune
