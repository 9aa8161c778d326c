#pragma once

#include <chrono>

#include "session/run_parts.h"
#include "session/session.h"
#include "train/checkpoint.h"
#include "train/schedule.h"

namespace longtune {

// Drives a session from where `state` stands to the last step, with the logs, evaluations and
// checkpoints in between.
class TrainingLoop {
 public:
  TrainingLoop(const RunParts& parts, const ScheduleSettings& schedule, Session& session,
               Objective& objective, RunState state);

  // Saves the result too.
  void run();

 private:
  using Clock = std::chrono::steady_clock;
  enum class Reason { asked, timed };

  void take_all_steps();
  Json take_step();
  void log_step(const Json& line);
  Json evaluate();
  bool is_due(Interval interval) const;
  bool evaluation_is_due() const;
  void save_checkpoint_if_due();
  void save_checkpoint(Reason reason);
  RunPosition position() const;
  void save_last_step();
  [[noreturn]] void stop();
  [[noreturn]] void end_after(const UserCodeFailed& error);

  RunParts parts_;
  Reporter& reporter_;
  Session& session_;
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
