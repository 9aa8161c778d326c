#pragma once

#include <string>

#include "plan/search.h"

namespace longtune {

// For a job that does not fit: the smallest change of each kind with which it does. Each has been
// rehearsed.
struct Remedies {
  Candidate closest;                        // the layout that comes closest to fitting
  std::vector<std::string> advice;          // what that lacks, and then the options that help
  std::vector<std::string> larger_machine;  // what takes more than this machine has
};

Remedies remedies(const PlanRequest& request, int64_t longest_length);

}  // namespace longtune
