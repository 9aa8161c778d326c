#pragma once

#include <optional>
#include <vector>

#include "core/file.h"

namespace longtune {

Path checkpoint_of(const Path& folder, int64_t step);
// By its name alone.
std::optional<int64_t> step_of(const Path& checkpoint);
// With their steps, the oldest first.
std::vector<std::pair<int64_t, Path>> checkpoints_in(const Path& folder);
// A kill in the middle leaves no half of a checkpoint under its name.
void discard(const Path& checkpoint);

}  // namespace longtune
