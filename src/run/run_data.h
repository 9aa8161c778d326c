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

// These two have their defaults worked out. The strategy may also be "end".
std::string evaluation_strategy(const Options& options);
std::optional<int64_t> chosen_prompt_length(const Options& options);

}  // namespace longtune
