#pragma once

#include "backend/backend.h"

namespace longtune {

// Host memory with every page touched.
Memory allocate_pages(Space space, int64_t bytes);

// Memory and copies for a back end whose device is the host's own processor. A copy is done when
// it returns.
class HostBackend : public Backend {
 public:
  Memory allocate(Space space, int64_t bytes) override { return allocate_pages(space, bytes); }
  Event copy(Tensor to, Tensor from) override;
  void wait(Event /*event*/) override {}
  void finish() override {}
};

}  // namespace longtune
