#pragma once

#include "explain/readings.h"

namespace longtune::logs {

struct Explanation {
  std::string_view cause;
  std::string_view summary;
  Reading reading;
  std::string_view more_gpus;    // whether they would help
  std::vector<std::string> fix;  // within the user's own trainer, the best first

  std::string_view confidence() const;
};

struct Diagnosis {
  Explanation first;  // its cause is "unknown" if the evidence is not there
  std::optional<Explanation> second;
  MemoryMessage memory;  // of the error that was explained
};

Diagnosis diagnose(const Log& log, const std::optional<ModelShape>& shape);

}  // namespace longtune::logs
