#pragma once

#include "format/safetensors.h"
#include "train/optimizer.h"

// The optimizer's moments in a checkpoint.
namespace longtune {

void load_moments(Optimizer& optimizer, const StoredTensors& file);
void save_moments(Optimizer& optimizer, const Path& path);

}  // namespace longtune
