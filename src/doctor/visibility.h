#pragma once

#include "backend/cuda_driver.h"
#include "doctor/nvml.h"
#include "doctor/problem.h"

namespace longtune {

// The GPUs that CUDA sees. NVML ignores CUDA_VISIBLE_DEVICES, and orders the GPUs differently.
struct Visibility {
  std::vector<Gpu> gpus;   // indexed by CUDA device number
  bool is_listed = false;  // Whether CUDA_VISIBLE_DEVICES is set.
  Problems problems;
};

// Uses the list that CUDA reports. If it reports none, applies CUDA's rules to the survey.
Visibility visible_gpus(const Survey& survey, const cuda::Shown& cuda);

// Whether CUDA_VISIBLE_DEVICES hides every GPU on purpose.
bool gpus_are_hidden();

// The shell command that sets CUDA_VISIBLE_DEVICES to exactly these GPUs.
std::string showing_only(const std::vector<Gpu>& gpus);

}  // namespace longtune
