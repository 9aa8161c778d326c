#pragma once

#include "core/random.h"

namespace longtune {

// The same numbers in every run.
class Draws {
 public:
  int64_t below(uint64_t limit) { return static_cast<int64_t>(derive(0, count_++) % limit); }
  int64_t up_to(uint64_t most) { return 1 + below(most); }

 private:
  uint64_t count_ = 0;
};

}  // namespace longtune
