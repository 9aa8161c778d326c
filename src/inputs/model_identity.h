#pragma once

#include "inputs/model_source.h"
#include "inputs/provenance.h"
#include "parallel/host_collectives.h"

namespace longtune {

// The model's `fingerprint`. All ranks call this together, and the ranks of a host each read a
// part.
uint64_t shared_fingerprint(const StoredModel& model, const HostCollectives& collectives);

// No value if any rank cannot open the weights. All ranks call this together.
std::optional<StoredModel> weights_if_at_hand(ModelSource& source,
                                              const HostCollectives& collectives);

// The contents of everything that a model's answers depend on. Without `weights`, that part is left
// out. All ranks call this together.
Provenance model_identity(const ModelSource& source, const std::optional<StoredModel>& weights,
                          const HostCollectives& collectives);

}  // namespace longtune
