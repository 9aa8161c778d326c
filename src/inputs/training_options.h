#pragma once

#include "batch/order.h"
#include "options/options.h"
#include "train/optimizer.h"
#include "train/schedule.h"

namespace longtune {

// What the options say of a run's steps.

Schedule chosen_schedule(const Options& options, const Order& order);
int64_t last_step_of(const Options& options, const Schedule& schedule);
// Of something that happens every epoch, or every so many steps.
int64_t steps_between(const Options& options, const Schedule& schedule, std::string_view strategy,
                      std::string_view steps_option);
OptimizerStep chosen_update(const Options& options, int64_t step, double rate,
                            double gradient_norm);
OptimizerKind chosen_optimizer(const Options& options);
bool saves_by_the_clock(const Options& options);
// The most that the run has on the disk at once, but for one that a stop adds.
int64_t checkpoints_at_once(const Options& options, const Order& order, int64_t first_step);

}  // namespace longtune
