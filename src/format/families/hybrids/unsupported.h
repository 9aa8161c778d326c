#pragma once

#include "format/json.h"

namespace longtune::families {

// For a model_type that is no family of ours. Refuses it with the reason, if it is known what the
// engine lacks for it.
void refuse_known_architecture(const Fields& config);

}  // namespace longtune::families
