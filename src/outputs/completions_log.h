#pragma once

#include "core/file.h"

namespace longtune {

// Cuts GRPO's completions.jsonl, which the front writes, back to the rounds that a run keeps: those
// up to `step`, with that step's evaluation only if it was finished. A file of that name with other
// lines is the user's, and stays as it is.
void keep_completions_until(const Path& folder, int64_t step, bool is_evaluated);

}  // namespace longtune
