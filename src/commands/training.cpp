#include "commands/training.h"

#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "doctor/host.h"
#include "format/families/family.h"
#include "inputs/model_identity.h"
#include "inputs/run_identity.h"
#include "inputs/training_options.h"
#include "model/weight_check.h"
#include "plan/report.h"
#include "session/planning.h"
#include "session/training_loop.h"
#include "train/reference.h"
#include "train/weight_files.h"

namespace longtune {
namespace {

constexpr int run_format = 1;

// Where the run stands, with the front made ready to tokenize the data as it was at first.
RunState state_to_go_on_from(const OutputFolder& output, DataSource& data) {
  RunState state;
  if (output.checkpoint_to_resume()) {
    state = read_run_state(*output.checkpoint_to_resume());
  } else if (output.resumes_here() && exists(output.path() / reference_date_file)) {
    state.template_date = read_text(output.path() / reference_date_file);
  }
  if (!state.template_date.empty()) data.set_template_date(state.template_date);
  state.template_date = data.template_date();
  data.bypass_token_cache(state.token_rules != todays_token_rules);
  return state;
}

void settle_batch_size(RunState& state, const Settings& settings, Reporter& reporter) {
  const int64_t chosen = chosen_batch_size(settings);
  if (state.batch_size == 0) state.batch_size = chosen;
  if (state.batch_size != chosen) {
    reporter.say(fmt::format("The batch size stays {}, as it was.", grouped(state.batch_size)));
  }
}

// Fewer rows make shorter epochs, which a checkpoint may have passed already.
Settings ending_no_earlier(Settings settings, const RunState& state, const Dataset& data,
                           std::string& note) {
  const Order order = chosen_order(settings, data, state.batch_size);
  const int64_t steps = chosen_schedule(settings.schedule, order).steps;
  if (settings.schedule.max_steps > 0 || steps >= state.step) return settings;
  note += fmt::format(" The epochs now end at step {}, so the run ends at the checkpoint.", steps);
  settings.schedule.max_steps = state.step;
  return settings;
}

// A resumed run keeps its layout, and so its bits, if it can.
Plan plan_to_run(const Planning& planning, const Settings& settings, const RunState& state) {
  const bool has_layout = !state.layout.empty() && !settings.layout.fields;
  if (has_layout) {
    if (std::optional<Plan> same = planning.plan_with(state.layout)) return *same;
  }
  Plan plan = planning.fitting_plan();
  if (has_layout) plan.advice.emplace_back("The checkpoint's layout no longer fits; this is new.");
  return plan;
}

void check_room_to_save(const Settings& settings, const Architecture& model, const Plan& plan,
                        const OutputFolder& output, int64_t checkpoints) {
  constexpr int64_t other_files = 1 << 20;
  const int64_t values = model.trained_parameters();
  const int64_t checkpoint = other_files + values * size_of(DType::float32) *
                                               (1 + moments_kept_by(settings.optimizer.kind));
  const int64_t result =
      other_files + values * size_of(model.lora ? DType::float32 : *settings.model.dtype);
  const int64_t offloaded = settings.machine.offload_folder ? 0 : plan.chosen.needs.disk.needed;
  const std::string what = fmt::format("with {} of {} the run takes a further",
                                       counted(checkpoints, "checkpoint"), size_text(checkpoint));
  const auto problem = disk_problem(
      output.path(), result + offloaded + checkpoints * checkpoint - output.bytes_to_be_freed(),
      what,
      checkpoints > 2 ? "give --save_total_limit 1 --save_minutes 0" : "give another --output_dir");
  if (problem) fail(Failure::machine, "{}", problem->text());
}

// Each host reads the model and the checkpoint by itself.
void check_same_start(const HostCollectives& collectives, const RunState& state) {
  const uint64_t own = derive(state.step, json_text(Json(state.identity)) + state.layout);
  if (collectives.share(own).front() == own) return;
  refuse("Rank {} has another model or checkpoint than rank 0. Give all hosts the same files.",
         collectives.rank().index);
}

// The files that the weights and moments start from, opened and checked before memory is taken.
struct StartingPoint {
  std::optional<StoredModel> model;
  std::optional<StoredTensors> adapter;
  std::optional<StoredTensors> moments;

  StartingPoint(ModelSource& source, const std::optional<Path>& checkpoint) {
    const Architecture& architecture = source.model();
    if (!checkpoint || architecture.lora) model = source.open_model();
    if (!checkpoint) {
      adapter = source.open_adapter();
      return;
    }
    if (architecture.lora) {
      check_adapter(architecture,
                    adapter.emplace(StoredTensors::of_file(*checkpoint / adapter_file)));
    } else {
      model = {architecture.config.family->view(StoredTensors::of_model(*checkpoint))};
      check_model(architecture, model->tensors);
    }
    moments = StoredTensors::of_file(*checkpoint / moments_file);
  }

  void load(ModelRunner& runner, uint64_t seed) const {
    load_model(runner.weights(), *model);
    adapter ? load_adapter(runner.weights(), *adapter) : start_adapter(runner.weights(), seed);
    if (moments) return load_moments(runner.optimizer(), *moments);
    runner.optimizer().clear_moments();
  }
};

// The reference model, for a checkpoint of the first release with this `identity`. Only its
// reference file knows which adapter the run started from.
StartingPoint first_start(ModelSource& source, const Path& checkpoint,
                          const RunIdentity& identity) {
  constexpr std::string_view need =
      "The checkpoint's pairs are tokenized differently today, so the model that the run started "
      "from must score them again.";
  std::optional<StartingPoint> start;
  try {
    start.emplace(source, std::nullopt);
  } catch (const Error& error) {
    fail(error.failure(), "{} {}", need, error.what());
  }
  const std::optional<Reference> stored = read_reference(checkpoint / reference_file);
  if (!stored || stored->start != first_release_start_key(identity, *start->model, start->adapter))
    refuse("{} Give the same model and --adapter as at first.", need);
  return *start;
}

// The run does not have its folder yet, so a stop saves nothing.
std::vector<double> scored_again(const StartingPoint& reference, const RunParts& parts,
                                 int64_t batch_size) {
  reference.load(parts.runner, parts.settings.seed);
  parts.services.control.catch_stop_signals();
  parts.runner.let_stop([&] {
    if (!parts.runner.collectives().any(parts.services.control.stop_requested())) return;
    fail(Failure::stopped, "Stopped while the pairs were scored again. The checkpoint is kept.");
  });
  return reference_surprisals(parts, batch_size);
}

// Writes run.json, which marks the run as finished, and returns the command's result.
Json finish(const RunParts& parts, const Plan& plan, const Json& measured) {
  const Path& folder = parts.output.path();
  const Architecture& model = parts.source.model();
  Json result{{"format", run_format}, {"plan", plan_json(plan, model)}, {"measured", measured}};
  parts.runner.collectives().lead([&] {
    write_json(folder / run_file, result);
    if (parts.settings.call.is_among(preferring)) remove(folder / reference_file);
    remove(folder / reference_date_file);
    parts.output.release();
  });
  parts.services.reporter.say(
      fmt::format("Saved the {} in {}.", model.lora ? "adapter" : "model", folder.string()));
  result["output_dir"] = folder.string();
  if (parts.settings.output.returns_details) result["metrics"] = parts.output.logged_lines();
  return result;
}

std::unique_ptr<Objective> chosen_objective(const RunParts& parts, const RunState& state,
                                            const StartingPoint& start,
                                            std::vector<double> surprisals) {
  const Settings& settings = parts.settings;
  if (settings.call.is_among(preferring)) {
    return preference_objective(
        parts, state.batch_size,
        {start_key(state.identity, start.adapter),
         first_release_start_key(state.identity, *start.model, start.adapter),
         std::move(surprisals)});
  }
  if (settings.pools()) return contrast_objective(parts);
  return settings.masks() && !parts.data.is_masked ? masked_objective(parts)
                                                   : next_token_objective(parts);
}

}  // namespace

Json train_at(RankContext& rank_context, const Settings& settings) {
  const Services& services = rank_context.services();
  const HostCollectives collectives = rank_context.collectives();
  const bool prefers = settings.call.is_among(preferring);
  ModelSource source = rank_context.source_for(settings);
  OutputFolder output{settings.output, source.folders(), collectives,
                      prefers ? reference_file : ""};
  output.verify_checkpoint(services.reporter);
  const std::optional<Path>& checkpoint = output.checkpoint_to_resume();
  RunState state = state_to_go_on_from(output, services.data);
  const std::optional<RunData> data = read_data(settings, source, services, collectives);
  if (!data) refuse("Name the data with --dataset_name.");
  source.learn_to_stop_at(data->training.stop_tokens());
  const RunIdentity stored = state.identity;
  std::string mending =
      hold_to(state, identity_of(settings, source, *data), services.data, collectives);
  if (checkpoint) services.reporter.say(fmt::format("Resuming from {}.", checkpoint->string()));
  settle_batch_size(state, settings, services.reporter);
  const bool is_mended = !mending.empty();
  const Settings steps =
      is_mended ? ending_no_earlier(settings, state, data->training, mending) : settings;

  const Planning planning{settings, source, step_demand(settings, &*data, state.batch_size),
                          rank_context.hardware(settings)};
  // As `plan_and_open`, but for a checkpoint's layout and files.
  const DType claimed = source.stored_dtype();
  Plan plan = plan_to_run(planning, settings, state);
  if (collectives.leads()) {
    const Order order = chosen_order(settings, data->training, state.batch_size);
    check_room_to_save(
        settings, source.model(), plan, output,
        checkpoints_at_once(settings.output.checkpoints, settings.schedule, order, state.step));
  }
  const StartingPoint start{source, checkpoint};
  if (source.stored_dtype() != claimed) plan = plan_to_run(planning, settings, state);
  // A full checkpoint has all weights, and so can do without the model's own.
  const std::optional<StoredModel> first_weights =
      checkpoint && !source.model().lora ? weights_if_at_hand(source, collectives) : start.model;
  if (first_weights) insist_on_weights(state.identity, *first_weights, collectives);
  std::optional<StartingPoint> reference;
  if (prefers && is_mended) reference = first_start(source, *checkpoint, stored);
  if (is_mended) services.reporter.say(mending);
  services.reporter.say(plan_text(plan, source.model()));
  state.layout = json_text(layout_json(plan.chosen.layout));
  check_same_start(collectives, state);

  const Job job = planning.job();
  std::vector<double> surprisals;
  if (reference) {  // A trainer keeps copies of the weights that it has used, so this has its own.
    const std::unique_ptr<Device> device = rank_context.take_memory(settings, plan);
    ModelRunner scorer{*device, job, plan.chosen.layout};
    const RunParts parts{settings, services, source, *reference->model, *data, output, scorer};
    surprisals = scored_again(*reference, parts, state.batch_size);
  }
  const std::unique_ptr<Device> device = rank_context.take_memory(settings, plan);
  ModelRunner runner{*device, job, plan.chosen.layout};
  start.load(runner, job.seed);
  const StoredModel started = set_carried_aside(runner.weights(), *start.model, output.path());
  const RunParts parts{steps, services, source, started, *data, output, runner};
  const std::unique_ptr<Objective> objective =
      chosen_objective(parts, state, start, std::move(surprisals));
  TrainingLoop{parts, *objective, state}.run();
  return finish(parts, plan, rank_context.measured(*device));
}

Json train(const Settings& settings, const Services& services, Network& network) {
  RankContext rank_context{services, network};
  return train_at(rank_context, settings);
}

}  // namespace longtune
