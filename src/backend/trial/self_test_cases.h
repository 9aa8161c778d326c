#pragma once

#include "backend/trial/trial.h"

namespace longtune {

struct NamedCase {
  const char* kernel;  // as Backend::stop_fusing knows it
  Case run;
  const char* otherwise = kernel;  // to blame if the plain form fails too
};

// A case comes after those of the kernels that it relies on.
std::vector<NamedCase> self_test_cases();

}  // namespace longtune
