#pragma once

#include <memory>

#include "backend/backend.h"

namespace longtune {

// What `make_cpu_backend(threads)` will say of itself, without starting its threads.
Traits cpu_traits(int threads);

// Vector kernels for the best instruction set that this processor has, on a pool of `threads`.
std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace longtune
