#pragma once

#include <chrono>

#include "session/objective.h"
#include "train/checkpoint.h"
#include "train/schedule.h"

namespace longtune {

// Steps from where `state` stands to the end, with the logs, evaluations and checkpoints between.
class TrainingLoop {
 public:
  TrainingLoop(RunParts parts, Objective& objective, RunState state);

  // Saves the result too.
  void run();

 private:
  using Clock = std::chrono::steady_clock;
  enum class Reason { asked, timed };

  Json take_step();
  Json evaluate();
  bool is_due(Interval interval) const;
  bool evaluation_is_due() const;
  void save_checkpoint_if_due();
  void save_checkpoint(Reason reason);
  void save_weights(const Path& folder, DType model_dtype) const;
  [[noreturn]] void stop();

  RunParts parts_;
  Objective& objective_;
  RunState state_;
  Order order_;
  Schedule schedule_;
  Progress progress_;
  int64_t first_step_;
  int64_t last_step_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point saved_ = started_;
};

}  // namespace longtune
