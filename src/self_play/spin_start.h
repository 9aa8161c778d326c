#pragma once

#include "self_play/spin_folder.h"
#include "session/rank_context.h"

namespace longtune {

struct SpinStart {
  SpinRecord record;  // what a resumed run must share with this one
  // Of the prompts to train on, and then of those to evaluate on.
  std::vector<Workload> generation_workloads;
};

// Checks that the data is sound and that both stages fit, before anything is written. From then on
// the rank holds the source's files open.
SpinStart check_spin_start(RankContext& rank, const Settings& settings, ModelSource& source);

// Refuses to resume with a change since the `earlier` record, and carries its kept iterations over.
// Rows that the first release tokenized differently do not count as a change.
void resume_record(SpinRecord& record, SpinRecord earlier, const SpinFolder& folder,
                   RankContext& rank);

}  // namespace longtune
