#pragma once

#include <optional>

#include "inputs/model_source.h"

namespace longtune {

// The files that a session's weights and moments start from. They are opened and checked before
// any memory is taken.
struct StartingPoint {
  StoredModel model;
  std::optional<StoredTensors> adapter;  // Without it, a LoRA adapter starts afresh.
  std::optional<StoredTensors> moments;  // Without them, they start at zero.

  static StartingPoint of_source(ModelSource& source);
  // A LoRA checkpoint has only the adapter, so the model still comes from the source.
  static StartingPoint of_checkpoint(ModelSource& source, const Path& checkpoint);
};

}  // namespace longtune
