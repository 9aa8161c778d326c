#include "plan/rehearse.h"

namespace longtune {

Rehearsed rehearse(const Job& job, const Layout& layout, Traits traits,
                   std::span<const int64_t> lengths, Rank rank, Loops loops) {
  std::vector<Sample> samples;
  for (const int64_t length : lengths) samples.push_back({length});
  Rehearsal rehearsal{traits, rank, loops};
  Device device{rehearsal, {}, rehearsal};
  Trainer trainer{device, job, layout};
  trainer.compute_gradients(samples, 1);
  trainer.apply({job.rule});
  return {device.peak(), rehearsal.tally()};
}

Footprint footprint_of(const Job& job, const Layout& layout, Traits traits) {
  constexpr std::array<int64_t, 1> one_token{1};
  return rehearse(job, layout, traits, one_token, {0, layout.mesh.devices()}).footprint;
}

}  // namespace longtune
