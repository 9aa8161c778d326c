#pragma once

#include "plan/hardware.h"
#include "plan/layout_choice.h"
#include "train/job.h"

namespace longtune {

// The samples that a job must have room for.
struct Workload {
  int64_t length = 0;                 // of the longest
  int64_t longest_in_a_step = 0;      // how many samples of a step may be that long
  std::vector<int64_t> typical_step;  // the lengths in the step whose time is estimated
};

// All that a plan depends on.
struct Request {
  Job job;
  Workload workload;
  Hardware hardware;
  LayoutChoice choice;

  // The same with other ranks, each with as many samples as before, and the mesh left open.
  Request with(DeviceCount device_count) const;
  Request with_length(int64_t length) const;
};

}  // namespace longtune
