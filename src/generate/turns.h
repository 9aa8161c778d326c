#pragma once

#include "train/job.h"

// Generation between the steps of training, on the weights as any training layout holds them.
namespace longtune {

// Its data-parallel ranks are copies of the model, which answer different groups. Training's
// context-parallel ranks are the stages of a pipeline, each of which caches only its own layers.
struct GenerationTurn {
  Job job;
  Layout layout;
};

// Each copy's cache has room for so many sequences of `answers.length`, if it has a use for them.
GenerationTurn generation_turn(const Job& steps, const Layout& training, Workload answers,
                               int64_t sequences);
// That of a job with rounds, whose layout has the size of the cache.
GenerationTurn generation_turn(const Job& steps, const Layout& training);

// The layers that each stage of such a pipeline runs. The last stages may have none.
std::vector<Span> layers_of_stages(const Architecture& model, int64_t stages);

}  // namespace longtune
