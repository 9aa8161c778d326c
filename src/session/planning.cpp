#include "session/planning.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "core/error.h"
#include "core/text.h"
#include "inputs/lora_options.h"
#include "inputs/training_options.h"
#include "plan/report.h"
#include "train/weight_files.h"

namespace longtune {

namespace {

std::string beyond_reach(const ModelConfig& config, int64_t length) {
  std::string text =
      fmt::format("Samples are longer than the model's max_position_embeddings of {}.",
                  grouped(config.trained_positions));
  if (config.has_rotary_scaling()) return text;
  return text +
         fmt::format(
             R"( YaRN reaches that far: --rope_scaling '{{"rope_type": "yarn", "factor": {}}}'.)",
             divide_up(length, config.trained_positions));
}

// With the samples that a row is taken to have where there is no data.
std::pair<Task, int64_t> task_of(const Settings& settings) {
  if (settings.call.is_among(preferring)) return {tasks::preference, 2};
  if (settings.command() == Command::encode) return {tasks::encoding, 1};
  return settings.pools() ? std::pair{tasks::contrast, 3} : std::pair{tasks::next_token, 1};
}

Home farthest_home(const MachineSettings& machine) {
  if (machine.offload == Offload::automatic)
    return machine.offload_folder ? Home::disk : Home::host;
  if (machine.offload == Offload::none) return Home::device;
  return machine.offload == Offload::host ? Home::host : Home::disk;
}

}  // namespace

int64_t chosen_batch_size(const Settings& settings) {
  constexpr int64_t texts_a_device = 256;
  const int64_t a_device = settings.command() == Command::encode
                               ? texts_a_device
                               : settings.batch.per_device * settings.batch.accumulation_steps;
  const int64_t product = a_device * settings.machine.devices.value;
  const int64_t size = settings.batch.size.value_or(product);
  if (size > most_samples) {
    refuse(
        "--per_device_train_batch_size times --gradient_accumulation_steps times the devices is "
        "{}, but a step "
        "holds at most {}.",
        grouped(size), counted(most_samples, "sample"));
  }
  return size;
}

Demand step_demand(const Settings& settings, const RunData* data, int64_t batch_size) {
  const auto [task, samples_a_row] = task_of(settings);
  Demand demand{.task = task, .step_samples = data == nullptr ? batch_size * samples_a_row : 0};
  Workload& workload = demand.workload;
  workload.longest_in_a_step = data == nullptr ? demand.step_samples : 1;
  if (data == nullptr) {
    if (!settings.data.max_length) refuse("A plan needs --max_length or --dataset_name.");
    workload.length = *settings.data.max_length;
    workload.typical_step.assign(static_cast<size_t>(demand.step_samples), workload.length);
    demand.step_tokens = demand.step_samples * workload.length;
    return demand;
  }
  const auto make_room_for = [&](const Dataset& dataset, int64_t rows) {
    workload.length = std::max(workload.length, dataset.longest_sample());
    demand.step_tokens = std::max(demand.step_tokens, dataset.largest_batch_tokens(rows));
    demand.step_samples = std::max(
        demand.step_samples, std::min(rows, dataset.units()) * dataset.most_samples_in_a_unit());
  };
  make_room_for(data->training, batch_size);
  if (data->evaluation)
    make_room_for(*data->evaluation,
                  evaluation_batch_size(settings, *data->evaluation, batch_size));
  Order order = chosen_order(settings, data->training, batch_size);
  for (const Sample& sample : data->training.samples_of(order.units_of(1))) {
    workload.typical_step.push_back(sample.length);
  }
  return demand;
}

Demand generation_demand(const Settings& settings, std::vector<int64_t> lengths,
                         int64_t new_tokens) {
  const int64_t at_once = std::min(settings.batch.size.value_or(1), std::ssize(lengths));
  const int64_t on_all = std::min(at_once * settings.machine.devices.value, std::ssize(lengths));
  Workload workload{.length = std::ranges::max(lengths),
                    .typical_step = {lengths.begin(), lengths.begin() + on_all}};
  std::ranges::nth_element(lengths, lengths.begin() + at_once, std::greater<>{});
  return {tasks::generation, std::move(workload),
          std::reduce(lengths.begin(), lengths.begin() + at_once), at_once, new_tokens};
}

Planning::Planning(const Settings& settings, const ModelSource& source, Demand demand,
                   Hardware hardware)
    : settings_(settings),
      source_(source),
      hardware_(std::move(hardware)),
      demand_(std::move(demand)) {
  const int64_t multiple = hardware_.traits.attention.front().head_multiple;
  for (const LayerSpec& layer : source.model().config.layers) {
    const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
    if (attention == nullptr || attention->head_dim % multiple == 0) continue;
    refuse(
        "The model's head_dim is {}, but on a GPU it must be a multiple of {}. Use --device cpu.",
        attention->head_dim, multiple);
  }
}

Job Planning::job_for(const Architecture& model) const {
  const DType narrow = *settings_.model.dtype;
  const DType stored = source_.stored_dtype();
  const bool stays_as_stored = hardware_.traits.mixes_types && size_of(stored) <= size_of(narrow);
  Workload workload = demand_.workload;
  workload.step_tokens = demand_.step_tokens;
  workload.step_samples = demand_.step_samples;
  workload.new_tokens = demand_.new_tokens;
  return {.model = model,
          .task = demand_.task,
          .workload = std::move(workload),
          .precision = {.narrow = narrow, .frozen = stays_as_stored ? stored : narrow},
          .optimizer = settings_.optimizer.kind,
          .seed = settings_.seed,
          .host_threads = settings_.machine.threads};
}

PlanRequest Planning::request() const {
  LayoutChoice choice = settings_.layout.choice();
  const Mesh in_layout = std::exchange(choice.mesh, with_chosen_axes(choice.mesh));
  for (const auto& [name, axis] : mesh_axes) {
    if (in_layout.*axis == 0 || in_layout.*axis == choice.mesh.*axis) continue;
    refuse("--{}_parallel is {}, but --layout has {}.", name, choice.mesh.*axis, in_layout.*axis);
  }
  return request_with(choice);
}

Plan Planning::fitting_plan(const std::string& advice) const {
  Plan found = plan();
  if (found.fits) return found;
  if (!advice.empty()) found.advice.push_back(advice);
  fail(Failure::does_not_fit, "{}", fmt::join(found.all_advice(), "\n"));
}

std::optional<Plan> Planning::plan_with(const std::string& layout) const {
  LayoutChoice choice = read_layout_choice({Json::parse(layout), "The checkpoint's layout"});
  choice.mesh.pipeline = 1;
  if (choice.mesh.devices() != hardware_.device_count.devices ||
      with_chosen_axes(choice.mesh) != choice.mesh) {
    return {};
  }
  choice.sequence_tokens = std::max(choice.sequence_tokens.value_or(0), demand_.workload.length);
  if (!Search{request_with(choice)}.any_fits()) choice.resident_layers.reset();
  const PlanRequest same = request_with(choice);
  const auto is_allowed = [&](std::optional<Home> home) { return home <= same.choice.farthest; };
  if (!std::ranges::all_of(choice.homes, is_allowed) || !Search{same}.any_fits()) return {};
  return plan_for(same);
}

Mesh Planning::with_chosen_axes(Mesh mesh) const {
  return {mesh.data, settings_.layout.context_parallel.value_or(mesh.context),
          settings_.layout.tensor_parallel.value_or(mesh.tensor),
          settings_.layout.pipeline_parallel.value_or(mesh.pipeline)};
}

PlanRequest Planning::request_with(LayoutChoice choice) const {
  choice.farthest = farthest_home(settings_.machine);
  return {job(), hardware_, choice};
}

Plan Planning::plan_for(const PlanRequest& request) const {
  Plan plan = make_plan(request);
  const ModelConfig& config = source_.model().config;
  if (!plan.fits && request.job.task.learns && !source_.model().lora) {
    const Architecture adapted{config, chosen_lora(settings_.lora, source_.model().lora_sites())};
    if (Search{{job_for(adapted), hardware_, request.choice}}.any_fits()) {
      plan.advice.emplace_back("It fits with --use_peft.");
    }
  }
  if (plan.length > config.trained_positions)
    plan.advice.push_back(beyond_reach(config, plan.length));
  return plan;
}

void PlannedModel::load(ModelWeights& into) const {
  load_model(into, weights);
  if (adapter) load_adapter(into, *adapter);
}

// Nothing is downloaded for a job that cannot fit. The files then have the last word on their type.
PlannedModel plan_and_open(const Planning& planning, ModelSource& source, Reporter& reporter,
                           const std::string& advice) {
  const DType claimed = source.stored_dtype();
  PlannedModel model{planning.fitting_plan(advice), source.open_model(), source.open_adapter()};
  if (source.stored_dtype() != claimed) model.plan = planning.fitting_plan(advice);
  reporter.say(plan_text(model.plan, source.model()));
  return model;
}

}  // namespace longtune
