#pragma once

#include <map>

#include "inputs/model_source.h"
#include "parallel/host_collectives.h"

namespace longtune {

std::string fingerprint_text(uint64_t key);

// The model's `fingerprint`. All ranks call this together, and those of a host share the reading.
uint64_t shared_fingerprint(const StoredModel& model, const HostCollectives& collectives);

// None if any rank lacks them. All ranks call this together.
std::optional<StoredModel> weights_if_at_hand(ModelSource& source,
                                              const HostCollectives& collectives);

// The contents of all that a model's answers depend on, each part under the name that a user knows
// it by. Without `weights`, that part is left out. All ranks call this together.
std::map<std::string, std::string> model_identity(const ModelSource& source,
                                                  const std::optional<StoredModel>& weights,
                                                  const HostCollectives& collectives);

}  // namespace longtune
