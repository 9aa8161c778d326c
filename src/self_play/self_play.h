#pragma once

#include <memory>

#include "self_play/spin_start.h"
#include "session/session.h"

namespace longtune {

// SPIN's loop. Each iteration answers the prompts with the last iteration's model, and then trains
// that model to prefer the real answers to its own.
//
// Every iteration's result is saved. Where the two layouts allow it, the next iteration generates
// with the weights that are still in memory, and otherwise it loads the saved ones. Both have the
// same bits: kernels read the master weights rounded just as saving and loading round them.
class SelfPlay {
 public:
  SelfPlay(RankContext& rank, const Settings& settings, SpinFolder folder, SpinStart start);

  // Whatever an earlier run has finished is left as it is.
  void run();

 private:
  bool play_unless_files_vanish(int64_t iteration);
  bool play(int64_t iteration);
  void generate_pairs(int64_t iteration, DataSplit split, std::string_view file);
  void train(int64_t iteration);
  Json recent_pairs(int64_t iteration) const;
  Settings starting_at(int64_t iteration, Settings stage) const;
  Footprint room_to_generate_after(const PlannedJob& steps) const;
  void restore_record() const;
  bool is_finished(int64_t iteration) const;
  bool has_model_for(int64_t iteration) const {
    return iteration == 0 || is_finished(iteration - 1);
  }

  RankContext& rank_;
  const Settings& settings_;
  SpinFolder folder_;
  SpinRecord record_;
  std::vector<Workload> generation_workloads_;
  int64_t iterations_;
  bool names_the_model_;  // and not an adapter in its place
  // The session that trained the last iteration, kept for the current one to generate with.
  std::unique_ptr<Session> trained_;
};

}  // namespace longtune
