#pragma once

#include "format/safetensors.h"
#include "train/optimizer.h"

// The moments of adamw_8bit in a checkpoint. The file has those of whole weights, so it is the same
// for every layout. docs/formats.md lists its tensors.
namespace longtune {

void load_coded_moments(Optimizer& optimizer, const StoredTensors& file);
// All ranks call this together.
void save_coded_moments(Optimizer& optimizer, const Path& path);

}  // namespace longtune
