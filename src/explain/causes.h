#pragma once

#include "explain/readings.h"

namespace longtune::logs {

struct Explanation {
  std::string_view cause;
  std::string_view summary;
  Reading reading;
  std::string_view more_gpus;    // says whether more GPUs would help
  std::vector<std::string> fix;  // changes to the user's own trainer, the best first

  std::string_view confidence() const;
};

struct Diagnosis {
  Explanation first;  // Its cause is "unknown" if the evidence is too weak.
  std::optional<Explanation> second;
  MemoryMessage memory;  // the figures in the error that was explained
};

Diagnosis diagnose(const Log& log, const std::optional<ModelShape>& shape);

}  // namespace longtune::logs
