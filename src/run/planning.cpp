#include "run/planning.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "run/training_loop.h"

namespace longtune {

int64_t chosen_batch_size(const Options& options) {
  const int64_t product = options.integer("per_device_train_batch_size") *
                          options.integer("gradient_accumulation_steps");
  const int64_t size = options.optional_integer("batch_size").value_or(product);
  const auto most = static_cast<int64_t>(find_option(options.command(), "batch_size").most);
  if (size > most) {
    refuse(
        "--per_device_train_batch_size times --gradient_accumulation_steps is {}, but a step "
        "holds at most {}.",
        grouped(size), counted(most, "sample"));
  }
  return size;
}

Planning::Planning(const Options& options, const ModelSource& source, const RunData* data,
                   int64_t batch_size, Hardware hardware)
    : options_(options), source_(source), hardware_(std::move(hardware)) {
  workload_.batch_size = batch_size;
  if (data == nullptr) {
    if (!options.has("max_length")) refuse("A plan needs --max_length or --dataset_name.");
    workload_.length = options.integer("max_length");
    workload_.typical_step.assign(static_cast<size_t>(batch_size), workload_.length);
    step_tokens_ = batch_size * workload_.length;
    return;
  }
  const auto make_room_for = [&](const Dataset& dataset) {
    workload_.length = std::max(workload_.length, dataset.longest_sample());
    step_tokens_ = std::max(step_tokens_, dataset.largest_batch_tokens(batch_size));
  };
  make_room_for(data->training);
  if (data->evaluation) make_room_for(*data->evaluation);
  Order order = chosen_order(options, data->training, batch_size);
  for (const Sample& sample : data->training.samples_of(order.units_of(1))) {
    workload_.typical_step.push_back(sample.length);
  }
}

Job Planning::job() const {
  const DType narrow = chosen_dtype(options_);
  const DType stored = source_.stored_dtype();
  const bool stays_as_stored = hardware_.traits.mixes_types && size_of(stored) <= size_of(narrow);
  return {source_.model(),
          {narrow, stays_as_stored ? stored : narrow},
          chosen_rule(options_),
          static_cast<uint64_t>(options_.integer("seed")),
          step_tokens_};
}

Plan Planning::plan() const {
  return plan_for(options_.has("layout") ? read_layout_choice({options_.at("layout"), "--layout"})
                                         : LayoutChoice{});
}

Plan Planning::plan_with(const std::string& layout) const {
  LayoutChoice choice = read_layout_choice({Json::parse(layout), "The checkpoint's layout"});
  choice.row_tokens = std::max(choice.row_tokens.value_or(0), workload_.length);
  return plan_for(choice);
}

Plan Planning::plan_for(LayoutChoice choice) const {
  if (options_.text("offload") == "none") choice.farthest = Home::device;
  Plan plan = make_plan(job(), workload_, hardware_, choice);
  const int64_t positions = source_.model().config.trained_positions;
  if (plan.length > positions) {
    plan.advice.push_back(fmt::format(
        "The model was trained on {}. To go beyond them, turn on YaRN with --rope_scaling.",
        counted(positions, "position")));
  }
  return plan;
}

}  // namespace longtune
