#pragma once

#include "backend/cuda_driver.h"
#include "doctor/nvml.h"
#include "doctor/problem.h"

namespace longtune {

// Which of a survey's GPUs CUDA shows. NVML ignores CUDA_VISIBLE_DEVICES, and has another order.
struct Visibility {
  std::vector<Gpu> gpus;   // by CUDA's ordinal
  bool is_listed = false;  // by the variable
  Problems problems;
};

// By CUDA's own word, where it gives one. If not, its rules are followed.
Visibility visible_gpus(const Survey& survey, const cuda::Shown& cuda);

// Whether the variable hides every GPU on purpose.
bool gpus_are_hidden();

// An assignment of the variable that shows just these.
std::string showing_only(const std::vector<Gpu>& gpus);

}  // namespace longtune
