#pragma once

#include <string>

#include "plan/search.h"

namespace longtune {

// For a job that does not fit.

Candidate closest_to_fitting(const Search& search);

// What is short and by how much, and then the smallest change of each kind with which the job fits.
// Each has been rehearsed.
std::vector<std::string> remedies(const Request& request, const Needs& closest,
                                  int64_t longest_length);

}  // namespace longtune
