// What a Search does only for a job that generates between its steps.
#include <utility>

#include "plan/bisection.h"
#include "plan/search.h"

namespace longtune {

Layout Search::with_largest_cache(Layout layout) const {
  if (!has_rounds() || request_.choice.cached_sequences) return layout;
  const auto fits = [&](int64_t sequences) {
    layout.cached_windows = sequences;
    return needs_of(layout).fit();
  };
  const int64_t least = std::exchange(layout.cached_windows, most_tokens);
  const int64_t useful = generation_turn(request_.job, layout).layout.cached_windows;
  layout.cached_windows = fits(useful) ? useful : last_that(least, useful - 1, fits);
  return layout;
}

// `some_samples` are those of the typical step that stand for all.
void Search::add_share_of_round(Candidate& step, std::span<const int64_t> some_samples) const {
  const Job& job = request_.job;
  const Hardware& hardware = request_.hardware;
  const Rounds rounds = job.workload.rounds.value();
  const auto add = [&](const Tally& tally, const Speeds& speeds, double times_a_round) {
    const int64_t ranks = hardware.device_count.devices_a_host;
    const double share = times_a_round / static_cast<double>(rounds.steps);
    const double seconds = share * speeds.seconds(tally, ranks);
    step.seconds += seconds;
    step.seconds_without_traffic += share * speeds.seconds(without_traffic(tally), ranks);
    return seconds;
  };
  step.seconds_generating = add(
      rehearse_round(job, step.layout, hardware.traits, hardware.first_rank()), hardware.speeds, 1);
  if (rounds.scoring_passes == 0) return;
  add(rehearse_scoring(job, step.layout, hardware.traits, some_samples, hardware.first_rank()),
      hardware.speeds_in(job.precision.narrow),
      static_cast<double>(rounds.scoring_passes * rounds.answers) /
          static_cast<double>(some_samples.size()));
}

}  // namespace longtune
