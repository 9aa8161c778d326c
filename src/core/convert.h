#pragma once

#include "core/tensor.h"

namespace longtune {

// Copies between equally shaped tensors that the host can address, converting between the
// floating-point types. Nothing converts to float16.
void convert_on_host(Tensor out, Tensor in);

}  // namespace longtune
