#pragma once

#include "inputs/run_data.h"
#include "plan/planner.h"

namespace longtune {

int64_t chosen_batch_size(const Settings& settings);

// What a job must have room for.
struct Demand {
  Task task = tasks::next_token;
  Workload workload;
  int64_t step_tokens = 0;  // as a Job has them
  int64_t step_samples = 0;
  int64_t new_tokens = 0;
};

// Without data, every sample is taken to be --max_length long.
Demand step_demand(const Settings& settings, const RunData* data, int64_t batch_size);
// For sequences of these lengths, answers included.
Demand generation_demand(const Settings& settings, std::vector<int64_t> lengths,
                         int64_t new_tokens);

// From options to a job and its plan. `plan` and the other commands share it, so they agree.
class Planning {
 public:
  Planning(const Settings& settings, const ModelSource& source, Demand demand, Hardware hardware);

  // These follow the type of the weight files, once the source has them.
  Job job() const { return job_for(source_.model()); }
  PlanRequest request() const;
  Plan plan() const { return plan_for(request()); }
  // Fails if it does not fit, with this line after the plan's own advice.
  Plan fitting_plan(const std::string& advice = "") const;
  // With a checkpoint's layout, as JSON. None if it does not fit, or is for another mesh.
  std::optional<Plan> plan_with(const std::string& layout) const;

 private:
  Job job_for(const Architecture& model) const;
  Mesh with_chosen_axes(Mesh mesh) const;
  PlanRequest request_with(LayoutChoice choice) const;
  Plan plan_for(const PlanRequest& request) const;

  const Settings& settings_;
  const ModelSource& source_;
  Hardware hardware_;
  Demand demand_;
};

// A plan that fits, with the files to load.
struct PlannedModel {
  Plan plan;
  StoredModel weights;
  std::optional<StoredTensors> adapter;

  void load(ModelWeights& into) const;
};

// Says the plan. `advice` is added to the message if the job does not fit.
PlannedModel plan_and_open(const Planning& planning, ModelSource& source, Reporter& reporter,
                           const std::string& advice = "");

}  // namespace longtune
