#pragma once

#include "model/architecture.h"

namespace longtune {

// As a model file names it.
std::string head_weight(const Architecture& model);

// Refuse files that lack a weight, have one of another shape, or hold any that the model has not.
void check_model(const Architecture& model, const StoredTensors& files);
void check_adapter(const Architecture& model, const StoredTensors& file);

}  // namespace longtune
