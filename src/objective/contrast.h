#pragma once

#include "backend/cpu/thread_pool.h"
#include "format/token_store.h"
#include "objective/summaries.h"
#include "parallel/host_collectives.h"

namespace longtune {

// The contrastive loss of a step: each query's cross-entropy over its scaled cosines with all
// positives and negatives. A sample's summary is its vector. The ranks divide the queries between
// them, and compute the cosines of a few at a time, on the host and in float64.
struct Contrast {
  std::span<const Sample> samples;
  // Which samples are queries. Each is followed by its positive, and then by any negatives.
  std::span<const int64_t> queries;
  double scale;
  HostCollectives collectives;
  cpu::ThreadPool& pool;
  bool needs_gradients = true;

  // As a SampleLoss. Leaves in `metrics` how often the positive ranks first, and the mean
  // reciprocal of its rank. Candidates with the positive's text do not lower its rank; other ties
  // do.
  double loss(std::span<double> gradients, std::span<const double> vectors, Metrics& metrics) const;
};

}  // namespace longtune
