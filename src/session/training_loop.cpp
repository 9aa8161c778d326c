#include "session/training_loop.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "inputs/training_options.h"
#include "outputs/checkpoint_folders.h"
#include "outputs/meter.h"

namespace longtune {
namespace {

std::string rows_text(const std::vector<int64_t>& rows) {
  constexpr size_t most_named = 32;
  std::set<int64_t> numbers;
  for (const int64_t row : rows) numbers.insert(row + 1);
  const size_t rest = numbers.size() - std::min(numbers.size(), most_named);
  return fmt::format(
      "row{} {}{}", numbers.size() > 1 ? "s" : "",
      fmt::join(numbers.begin(), std::prev(numbers.end(), static_cast<int64_t>(rest)), ", "),
      rest > 0 ? fmt::format(" and {} more", rest) : "");
}

// The metrics that a step's line on the terminal shows.
std::string headline(const Json& line, const std::string& prefix) {
  std::string text;
  for (const auto& [key, name] : {std::pair{"rewards/margins", "margin"},
                                  {"reward", "reward"},
                                  {"accuracy", "accuracy"},
                                  {"mrr", "MRR"},
                                  {balance_loss_name, "balance loss"}}) {
    if (line.contains(prefix + key))
      text += fmt::format(", {} {:.4f}", name, line[prefix + key].get<double>());
  }
  if (line.contains("experts/max_load"))
    text +=
        fmt::format(", busiest expert {:.1f}x the mean", line["experts/max_load"].get<double>());
  return text;
}

// Adds a step's metrics, and returns the means over the steps that had each.
Metrics add_metrics(Unlogged& since, const Metrics& of_step) {
  for (const auto& [name, value] : of_step) {
    if (since.steps > 1 && !since.metric_sums.contains(name))
      since.metric_gaps[name] = since.steps - 1;
    since.metric_sums[name] += value;
  }
  Metrics means;
  for (const auto& [name, sum] : since.metric_sums) {
    if (!of_step.contains(name)) ++since.metric_gaps[name];
    const int64_t gaps = since.metric_gaps.contains(name) ? since.metric_gaps.at(name) : 0;
    means[name] = sum / static_cast<double>(since.steps - gaps);
  }
  return means;
}

std::string_view why_rows_are_left_out(const RunParts& parts) {
  if (parts.settings.reinforces()) return "a last round that is not full";
  return parts.data.training.groups().empty() ? "a last batch of one could have no negative"
                                              : "the files' partial batches";
}

}  // namespace

TrainingLoop::TrainingLoop(const RunParts& parts, const ScheduleSettings& schedule,
                           Session& session, Objective& objective, RunState state)
    : parts_(parts),
      reporter_(parts.rank.reporter()),
      session_(session),
      objective_(objective),
      state_(std::move(state)),
      order_(chosen_order(parts.settings, parts.data.training, state_.batch_size)),
      schedule_(chosen_schedule(schedule, order_)),
      first_step_(state_.step),
      last_step_(last_step_of(schedule, schedule_)) {
  session_.on_stop([] { throw Error{Failure::stopped, ""}; });
}

void TrainingLoop::run() {
  if (state_.step > last_step_) {
    refuse("The checkpoint is at step {}, and this run ends at step {}. Raise {}.", state_.step,
           last_step_,
           last_step_ < schedule_.steps ? "--stop_after_n_steps"
                                        : "--max_steps or --num_train_epochs");
  }
  parts_.output.claim(state_.step);
  if (const int64_t rows = order_.units_left_out(); rows > 0) {
    reporter_.say(fmt::format("Each epoch leaves out {}: {}.", counted(rows, "row"),
                              why_rows_are_left_out(parts_)));
  }
  parts_.rank.services().control.catch_stop_signals();
  try {
    take_all_steps();
  } catch (const UserCodeFailed& error) {
    end_after(error);
  } catch (const Error& error) {
    if (error.failure() == Failure::stopped) stop();
    throw;
  }
  parts_.output.save_result(
      reporter_, [&](const Path& folder) { session_.save(folder, *parts_.settings.model.dtype); });
}

void TrainingLoop::take_all_steps() {
  objective_.prepare(session_);
  // A stop may have cut the resumed step's evaluation short.
  if (state_.step > 0 && parts_.output.resumes_here() && evaluation_is_due() &&
      !parts_.output.has_logged(state_.step, "eval_loss")) {
    parts_.output.log(evaluate(), reporter_);
  }
  started_ = saved_ = Clock::now();
  while (state_.step < last_step_) {
    const Json line = take_step();
    if (is_due(parts_.settings.output.logging)) log_step(line);
    if (evaluation_is_due()) parts_.output.log(evaluate(), reporter_);
    save_checkpoint_if_due();
  }
}

void TrainingLoop::log_step(const Json& line) {
  parts_.output.log(line, reporter_);
  state_.unlogged = {};
  reporter_.say(fmt::format(
      "Step {} of {}: loss {:.4f}{}, {} tokens a second, {} left.", grouped(state_.step),
      grouped(last_step_), line["loss"].get<double>(), headline(line, ""),
      grouped(std::llround(line["tokens"].get<double>() / line["seconds"].get<double>())),
      duration_text(progress_.seconds_left)));
}

// Returns the line that the log would get now.
Json TrainingLoop::take_step() {
  const auto began = Clock::now();
  const int64_t step = state_.step + 1;
  const std::span<const int64_t> units = order_.units_of(step);
  const StepBatch batch{.split = DataSplit::training,
                        .units = units,
                        .samples = parts_.data.training.samples_of(units),
                        .step = step};
  const double rate = schedule_.rate_at(step);
  objective_.make_samples(session_, batch, position());
  Scores scores = session_.step(objective_, batch, rate);
  const StepResult& result = scores.result;
  if (!result.is_finite()) {
    fail(Failure::run,
         "Step {} has the loss {} and the gradient norm {}, and was not applied. Its samples are "
         "from {} of the training data. {}",
         step, result.loss, result.gradient_norm, rows_text(parts_.data.training.rows_of(units)),
         step == 1 ? "Check the model's weights." : "Lower --learning_rate.");
  }
  state_.step = step;

  const int64_t tokens = scores.tokens.value_or(all_tokens(batch.samples));
  const double seconds = seconds_since(began);
  Unlogged& since = state_.unlogged;
  ++since.steps;
  since.tokens += tokens;
  since.loss_sum += result.loss;
  since.seconds += seconds;
  const double seconds_per_step = seconds_since(started_) / static_cast<double>(step - first_step_);
  progress_ = {.step = step,
               .steps = last_step_,
               .loss = result.loss,
               .tokens_per_second = static_cast<double>(tokens) / seconds,
               .seconds_left = seconds_per_step * static_cast<double>(last_step_ - step)};
  reporter_.progress(progress_);
  Json line{{"step", step},
            {"epoch", position().epoch},
            {"loss", since.loss_sum / static_cast<double>(since.steps)},
            {"grad_norm", result.gradient_norm},
            {"learning_rate", rate},
            {"tokens", since.tokens},
            {"seconds", since.seconds}};
  scores.metrics.insert(result.routing.begin(), result.routing.end());
  for (const auto& [name, mean] : add_metrics(since, scores.metrics)) line[name] = mean;
  return line;
}

// Batches count by their weight, so that the means do not depend on the batch size. The balance
// loss is a mean over samples, whatever the objective's weight is.
Json TrainingLoop::evaluate() {
  const Dataset& data = *parts_.data.evaluation;
  Order order{{{0, data.units()}},
              evaluation_batch_size(parts_.settings, data, state_.batch_size),
              std::nullopt};
  Metrics sums;
  Metrics weights;
  Metrics sums_by_sample;
  double samples = 0;
  for (int64_t number = 1; number <= order.steps_per_epoch(); ++number) {
    const std::span<const int64_t> units = order.units_of(number);
    const StepBatch batch{
        .split = DataSplit::evaluation, .units = units, .samples = data.samples_of(units)};
    objective_.make_samples(session_, batch, position());
    Scores scores = session_.evaluate(objective_, batch);
    const StepResult& result = scores.result;
    scores.metrics["loss"] = result.loss - result.balance_term;
    for (const auto& [name, value] : scores.metrics) {
      sums[name] += scores.weight * value;
      weights[name] += scores.weight;
    }

    if (!result.routing.contains(balance_loss_name)) continue;
    const auto count = static_cast<double>(batch.samples.size());
    sums_by_sample["loss"] += count * result.balance_term;
    sums_by_sample[balance_loss_name] += count * result.routing.at(balance_loss_name);
    samples += count;
  }

  Metrics means;
  // Masking may have chosen no token.
  for (const auto& [name, sum] : sums) means[name] = sum / std::max(weights[name], 1.0);
  for (const auto& [name, sum] : sums_by_sample) means[name] += sum / samples;

  Json line{{"step", state_.step}};
  for (const auto& [name, mean] : means) line["eval_" + name] = mean;
  reporter_.say(fmt::format("Step {}: evaluation loss {:.4f}{}.", grouped(state_.step),
                            means["loss"], headline(line, "eval_")));
  return line;
}

// Whatever happens at intervals also happens after the last step.
bool TrainingLoop::is_due(Interval interval) const {
  if (interval.strategy == Strategy::no) return false;
  if (state_.step == last_step_) return true;
  return interval.strategy != Strategy::end &&
         state_.step % steps_between(interval, schedule_) == 0;
}

bool TrainingLoop::evaluation_is_due() const {
  return is_due(parts_.settings.evaluation_interval());
}

void TrainingLoop::save_checkpoint_if_due() {
  const CheckpointSettings& checkpoints = parts_.settings.output.checkpoints;
  const bool is_time =
      checkpoints.saves_by_the_clock() && seconds_since(saved_) >= 60 * checkpoints.minutes;
  if (is_due(checkpoints.interval)) {
    save_checkpoint(Reason::asked);
  } else if (parts_.rank.collectives().any(is_time)) {
    save_checkpoint(Reason::timed);
  }
}

void TrainingLoop::save_checkpoint(Reason reason) {
  parts_.output.save_checkpoint(state_.step, reporter_, [&](const Path& folder) {
    session_.save_with_moments(folder);
    parts_.rank.collectives().lead([&] {
      objective_.save(folder, state_.step);
      write_run_state(folder, state_);
      if (reason == Reason::timed) mark_as_timed(folder);
    });
  });
  saved_ = Clock::now();
}

RunPosition TrainingLoop::position() const {
  const auto steps_per_epoch = static_cast<double>(order_.steps_per_epoch());
  return {.finished_steps = state_.step,
          .all_steps = schedule_.steps,
          .epoch = static_cast<double>(state_.step) / steps_per_epoch};
}

void TrainingLoop::save_last_step() {
  if (state_.step > 0 && !parts_.output.has_checkpoint(state_.step)) save_checkpoint(Reason::asked);
}

// The ranks meet, so that none ends the run while the leader is still saving.
void TrainingLoop::end_after(const UserCodeFailed& error) {
  save_last_step();
  parts_.rank.collectives().meet();
  if (state_.step == 0) fail(error.failure(), "{}", error.what());
  fail(error.failure(), "{}\nStep {} is saved. {}", error.what(), state_.step, how_to_go_on);
}

void TrainingLoop::stop() {
  if (state_.step == 0 && !parts_.output.has_progress()) {
    fail(Failure::stopped, "Stopped before the first step was finished.");
  }
  save_last_step();
  fail(Failure::stopped, "Stopped, with {} saved. {}",
       state_.step == 0 ? "the work before the first step" : fmt::format("step {}", state_.step),
       how_to_go_on);
}

}  // namespace longtune
