#pragma once

#include "doctor/visibility.h"

namespace longtune {

// Why no run could use it.
std::optional<Problem> fault_of(const Gpu& gpu, const Survey& survey, bool is_alone);
std::optional<Problem> driver_problem(const Survey& survey,
                                      const std::optional<std::string>& torch_cuda);

// What to do about a card that others hold.
std::string waiting_for(const Gpu& gpu);
// "Process 4100 (python) holds 2.62 GiB", and so on. Empty if next to nothing is held.
std::string holders_text(const Gpu& gpu);

}  // namespace longtune
