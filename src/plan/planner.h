#pragma once

#include <string>
#include <vector>

#include "plan/hardware.h"
#include "plan/layout_choice.h"
#include "plan/rehearse.h"
#include "plan/reserve.h"

namespace longtune {

// The samples that a job must have room for.
struct Workload {
  int64_t length = 0;                 // of the longest
  int64_t longest_in_a_step = 0;      // how many samples of a step may be that long
  std::vector<int64_t> typical_step;  // the lengths in the step whose time is estimated
};

struct Plan {
  bool fits = false;
  int64_t length = 0;
  int64_t longest_length = 0;
  // The fastest that fits. If none does, the one that comes closest.
  Layout layout;
  Footprint footprint;  // of the fullest rank
  Reserve reserve;
  double step_seconds = 0;  // if it fits
  Hardware hardware;
  std::vector<std::string> advice;  // when nothing fits, what is short and what would help
};

Plan make_plan(const Job& job, const Workload& workload, const Hardware& hardware,
               const LayoutChoice& choice);

}  // namespace longtune
