#include "plan/request.h"

#include <algorithm>

namespace longtune {

Request Request::with(DeviceCount device_count) const {
  Request other = *this;
  const auto scaled = [&](int64_t count) {
    return std::max(divide_up(count * device_count.devices, hardware.device_count.devices),
                    int64_t{1});
  };
  other.hardware = hardware.with(device_count);
  other.choice.mesh = open_mesh;
  if (job.task == Task::generation) return other;
  other.job.step_samples = scaled(job.step_samples);
  other.workload.longest_in_a_step = scaled(workload.longest_in_a_step);
  other.job.step_tokens =
      std::max(scaled(job.step_tokens), other.workload.longest_in_a_step * workload.length);
  return other;
}

Request Request::with_length(int64_t length) const {
  Request other{job, {length, workload.longest_in_a_step}, hardware, choice};
  other.job.step_tokens =
      std::max(length, job.step_tokens + workload.longest_in_a_step * (length - workload.length));
  return other;
}

}  // namespace longtune
