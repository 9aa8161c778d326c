#pragma once

#include "inputs/provenance.h"
#include "inputs/run_data.h"
#include "train/checkpoint.h"

namespace longtune {

// What a training run is made from, except its weights, which are opened later.
Provenance identity_of(const Settings& settings, const ModelSource& source, const RunData& data);

// Gives a new run this identity, and refuses to resume a run that had another. For a checkpoint of
// the first release, the data may differ if it is tokenized differently today; a note for the user
// is then returned. All ranks call this and the next function together.
std::string hold_to(RunState& state, const Provenance& fresh, DataSource& data,
                    const HostCollectives& collectives);
// The same for the weights that the run starts from.
void insist_on_weights(Provenance& identity, const StoredModel& weights,
                       const HostCollectives& collectives);

// A key of a run's data and starting point, under which DPO's reference scores are stored.
uint64_t start_key(const Provenance& identity, const std::optional<StoredTensors>& adapter);
// The same key as the first release made it, from the first bytes of each tensor.
uint64_t first_release_start_key(Provenance identity, const StoredModel& model,
                                 const std::optional<StoredTensors>& adapter);

}  // namespace longtune
