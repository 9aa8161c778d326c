#include "inputs/training_options.h"

#include <cmath>

#include "core/text.h"

namespace longtune {
namespace {

int64_t round_upwards(double value) { return std::llround(std::ceil(value)); }

// Below 1, a number of steps is a share of all of them.
int64_t as_steps(double value, int64_t steps) {
  return value < 1 ? round_upwards(value * static_cast<double>(steps))
                   : static_cast<int64_t>(value);
}

}  // namespace

Schedule chosen_schedule(const Options& options, const Order& order) {
  const int64_t steps = options.integer("max_steps") > 0
                            ? options.integer("max_steps")
                            : round_upwards(options.number("num_train_epochs") *
                                            static_cast<double>(order.steps_per_epoch()));
  const double warmup = options.number("warmup_steps");
  return {*named<Decay>(decay_names, options.text("lr_scheduler_type")),
          options.number("learning_rate"),
          warmup > 0 ? as_steps(warmup, steps)
                     : round_upwards(options.number("warmup_ratio") * static_cast<double>(steps)),
          steps,
          order.steps_per_epoch(),
          options.number("lr_gamma")};
}

int64_t last_step_of(const Options& options, const Schedule& schedule) {
  return std::min(schedule.steps,
                  options.optional_integer("stop_after_n_steps").value_or(schedule.steps));
}

OptimizerStep chosen_update(const Options& options, int64_t step, double rate,
                            double gradient_norm) {
  constexpr double rmsprop_alpha = 0.99;
  constexpr double clipping_epsilon = 1e-6;
  OptimizerStep update{chosen_optimizer(options), step, 1, rate, options.number("weight_decay")};
  if (const double limit = options.number("max_grad_norm"); limit > 0) {
    update.gradient_scale = std::min(1.0, limit / (gradient_norm + clipping_epsilon));
  }
  if (update.kind == OptimizerKind::adamw) {
    update.beta1 = options.number("adam_beta1");
    update.beta2 = options.number("adam_beta2");
    update.epsilon = options.number("adam_epsilon");
  } else {
    update.beta2 = rmsprop_alpha;
  }
  return update;
}

OptimizerKind chosen_optimizer(const Options& options) {
  return named<OptimizerKind>(optimizer_names, options.text("optim"))
      .value_or(OptimizerKind::adamw);
}

bool saves_by_the_clock(const Options& options) {
  return options.text("save_strategy") != "no" && options.number("save_minutes") > 0;
}

int64_t checkpoints_at_once(const Options& options, const Order& order, int64_t first_step) {
  const std::string strategy = options.text("save_strategy");
  if (strategy == "no") return 0;
  const Schedule schedule = chosen_schedule(options, order);
  const int64_t interval = steps_between(options, schedule, strategy, "save_steps");
  const int64_t last_step = last_step_of(options, schedule);
  const int64_t saves = divide_up(last_step, interval) - first_step / interval;
  if (saves <= 0) return 0;
  // An old checkpoint goes only once the new one is whole.
  const int64_t asked =
      std::min(saves, options.optional_integer("save_total_limit").value_or(saves) + 1);
  const bool has_steps_between = std::min(interval, last_step) > 1;
  return asked + (saves_by_the_clock(options) && has_steps_between ? 1 : 0);
}

int64_t steps_between(const Options& options, const Schedule& schedule, std::string_view strategy,
                      std::string_view steps_option) {
  return strategy == "epoch" ? schedule.steps_per_epoch
                             : as_steps(options.number(steps_option), schedule.steps);
}

}  // namespace longtune
