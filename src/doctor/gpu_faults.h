#pragma once

#include "doctor/visibility.h"

namespace longtune {

// Why the GPU cannot be used, if it cannot. `is_alone` means that the run has only one device.
std::optional<Problem> fault_of(const Gpu& gpu, const Survey& survey, bool is_alone);
std::optional<Problem> driver_problem(const Survey& survey,
                                      const std::optional<std::string>& torch_cuda);

// The fix to suggest for a GPU that other processes are using.
std::string waiting_for(const Gpu& gpu);
// Sentences such as "Process 4100 (python) holds 2.62 GiB." Empty if almost no memory is in use.
std::string holders_text(const Gpu& gpu);

}  // namespace longtune
