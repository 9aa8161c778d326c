#pragma once

#include "model/architecture.h"

namespace longtune {

// Takes the memory in which a rank's layers cache the sequences that are being answered: a matrix
// for each layer, with a row for each of `tokens`.
std::vector<Tensor> take_caches(Device& device, const Architecture& model, DType dtype,
                                int64_t tokens);

}  // namespace longtune
