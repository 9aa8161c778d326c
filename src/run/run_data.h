#pragma once

#include "batch/dataset.h"
#include "parallel/team.h"
#include "run/model_source.h"

namespace longtune {

struct RunData {
  Dataset training;
  std::optional<Dataset> evaluation;
};

// Has the front tokenize the data, and says what was cut or dropped. None if it has no data.
// Only the leader's front is asked.
std::optional<RunData> read_data(const Options& options, const ModelSource& source, Front& front,
                                 const Team& team);

// --eval_strategy, with its default worked out.
std::string evaluation_strategy(const Options& options);

}  // namespace longtune
