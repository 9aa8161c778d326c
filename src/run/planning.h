#pragma once

#include "plan/planner.h"
#include "run/run_data.h"

namespace longtune {

int64_t chosen_batch_size(const Options& options);

// From options and data to a job and its plan. `plan` and training share it, so they agree.
class Planning {
 public:
  // Without data, every sample is taken to be --max_length long.
  Planning(const Options& options, const ModelSource& source, const RunData* data,
           int64_t batch_size, Hardware hardware);

  // These follow the type of the weight files, once the source has them.
  Job job() const { return job_for(source_.model()); }
  Request request() const;
  Plan plan() const { return plan_for(request()); }
  // With a checkpoint's layout, as JSON. None if it does not fit, or is for another mesh.
  std::optional<Plan> plan_with(const std::string& layout) const;

 private:
  Job job_for(const Architecture& model) const;
  Mesh with_chosen_axes(Mesh mesh) const;
  Request request_with(LayoutChoice choice) const;
  Plan plan_for(const Request& request) const;

  const Options& options_;
  const ModelSource& source_;
  Hardware hardware_;
  Workload workload_;
  int64_t step_tokens_ = 0;
};

}  // namespace longtune
