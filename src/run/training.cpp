#include "run/training.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "diagnose/host.h"
#include "model/weight_check.h"
#include "plan/report.h"
#include "run/commands.h"
#include "run/encoding.h"
#include "run/planning.h"
#include "run/training_loop.h"
#include "run/training_options.h"
#include "train/weight_files.h"

namespace longtune {
namespace {

constexpr int run_format = 1;

std::string fingerprint(uint64_t key) { return fmt::format("fingerprint {:016x}", key); }

std::map<std::string, std::string> identity_of(const Options& options, const ModelSource& source,
                                               const RunData& data) {
  const auto described = [](const Dataset& rows) {
    return fmt::format("{} rows, {}", rows.units(), fingerprint(rows.fingerprint()));
  };
  std::map<std::string, std::string> identity{
      {"data", described(data.training)},
      {"model config", fingerprint(derive(0, json_text(source.config())))},
      {"method", source.method()},
      {"seed", std::to_string(options.integer("seed"))},
      {"order", options.flag("shuffle") ? "shuffled" : "the data's own"},
      {"optimizer", std::string{name_in(rule_names, chosen_rule(options))}}};
  // The model that they would need is gone once training has begun.
  if (options.call().is_among(preferring)) {
    identity["evaluation data"] = data.evaluation ? described(*data.evaluation) : "none";
  }
  if (source.encoding()) identity["encoder"] = source.encoding()->text();
  identity["objective"] = masks(options) ? "mntp" : options.text("command");
  return identity;
}

// Notes a part of a new run's identity, and holds a resumed run to its own.
void insist_on(RunState& state, const std::string& what, const std::string& value) {
  const std::string& before = state.identity.try_emplace(what, value).first->second;
  if (before == value) return;
  refuse("The checkpoint cannot be resumed with a change of {}: it had {}, and this run has {}.",
         what, before, value);
}

RunState resumed_state(const Path& checkpoint, const RunState& fresh, Front& front) {
  RunState state = read_run_state(checkpoint);
  for (const auto& [what, value] : fresh.identity) insist_on(state, what, value);
  front.say(fmt::format("Resuming from {}.", checkpoint.string()));
  if (state.batch_size != fresh.batch_size) {
    front.say(fmt::format("The batch size stays {}, as it was.", grouped(state.batch_size)));
  }
  return state;
}

// A resumed run keeps its layout, and so its bits, if it can.
Plan plan_to_run(const Planning& planning, const Options& options, const RunState& state) {
  const bool has_layout = !state.layout.empty() && !options.has("layout");
  if (has_layout) {
    if (std::optional<Plan> same = planning.plan_with(state.layout)) return *same;
  }
  Plan plan = planning.fitting_plan();
  if (has_layout) plan.advice.emplace_back("The checkpoint's layout no longer fits; this is new.");
  return plan;
}

void check_room_to_save(const Options& options, const Architecture& model, const Plan& plan,
                        const OutputFolder& output, int64_t checkpoints) {
  constexpr int64_t other_files = 1 << 20;
  const int64_t values = model.trained_parameters();
  const int64_t checkpoint =
      other_files + values * size_of(DType::float32) * (1 + moments_kept_by(chosen_rule(options)));
  const int64_t result =
      other_files + values * size_of(model.lora ? DType::float32 : chosen_dtype(options));
  const int64_t offloaded = options.has("offload_dir") ? 0 : plan.chosen.needs.disk.needed;
  const std::string what = fmt::format("with {} of {} the run takes a further",
                                       counted(checkpoints, "checkpoint"), size_text(checkpoint));
  const auto problem = disk_problem(
      output.path(), result + offloaded + checkpoints * checkpoint - output.bytes_to_be_freed(),
      what, checkpoints > 2 ? "give --save_total_limit 1" : "give another --output_dir");
  if (problem) fail(Failure::machine, "{}", problem->text());
}

// Each host reads the model and the checkpoint by itself.
void check_same_start(const Team& team, const RunState& state) {
  const uint64_t own = derive(state.step, json_text(Json(state.identity)) + state.layout);
  if (team.share(own).front() == own) return;
  refuse("Rank {} has another model or checkpoint than rank 0. Give all hosts the same files.",
         team.rank().index);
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
      model = {StoredTensors::of_model(*checkpoint)};
      check_model(architecture, model->tensors);
    }
    moments = StoredTensors::of_file(*checkpoint / moments_file);
  }

  uint64_t key() const {
    return derive(model->fingerprint(), adapter ? adapter->fingerprint() : 0);
  }

  void load(Trainer& trainer, uint64_t seed) const {
    load_model(trainer.device(), trainer.decoder(), *model);
    adapter ? load_adapter(trainer.device(), trainer.decoder(), *adapter)
            : start_adapter(trainer, seed);
    if (moments) return load_moments(trainer, *moments);
    for (Optimizer& optimizer : trainer.optimizers()) optimizer.clear_moments();
  }
};

// A full checkpoint has all weights, and so can do without the model's own.
std::optional<uint64_t> first_weights(const StartingPoint& start, ModelSource& source,
                                      bool resumes) {
  if (!resumes || source.model().lora) return start.model->fingerprint();
  try {
    return source.open_model().fingerprint();
  } catch (const Error&) {
    return {};
  }
}

std::unique_ptr<Goal> chosen_goal(const RunParts& parts, const RunState& state, uint64_t start) {
  const Options& options = parts.options;
  if (options.call().is_among(preferring))
    return preference_goal(parts, state.batch_size, derive(start, json_text(Json(state.identity))));
  if (pools(options)) return contrast_goal(parts);
  return masks(options) && !parts.data.is_masked ? masked_goal(parts) : next_token_goal(parts);
}

}  // namespace

Json train_at(Station& station, const Options& options) {
  Front& front = station.front();
  const Team team = station.team();
  const bool prefers = options.call().is_among(preferring);
  ModelSource source = station.source_for(options);
  OutputFolder output{options, source.folders(), team, prefers ? reference_file : ""};
  output.verify_checkpoint(front);
  const std::optional<Path>& checkpoint = output.checkpoint_to_resume();
  const std::optional<RunData> data = read_data(options, source, front, team);
  if (!data) refuse("Name the data with --dataset_name.");
  RunState state{0, chosen_batch_size(options), "", identity_of(options, source, *data)};
  if (checkpoint) state = resumed_state(*checkpoint, state, front);

  const Planning planning{options, source, step_demand(options, &*data, state.batch_size),
                          station.hardware(options)};
  // As `plan_and_open`, but for a checkpoint's layout and files.
  const DType claimed = source.stored_dtype();
  Plan plan = plan_to_run(planning, options, state);
  if (team.leads()) {
    const Order order = chosen_order(options, data->training, state.batch_size);
    check_room_to_save(options, source.model(), plan, output,
                       checkpoints_at_once(options, order, state.step));
  }
  const StartingPoint start{source, checkpoint};
  if (source.stored_dtype() != claimed) plan = plan_to_run(planning, options, state);
  if (const auto key = first_weights(start, source, checkpoint.has_value()))
    insist_on(state, "model weights", fingerprint(*key));
  front.say(plan_text(plan, source.model()));
  state.layout = json_text(layout_json(plan.chosen.layout));
  check_same_start(team, state);

  const Job job = planning.job();
  const std::unique_ptr<Device> device = station.take_memory(options, plan);
  Trainer trainer{*device, job, plan.chosen.layout};
  start.load(trainer, job.seed);
  const StoredModel started = set_head_aside(trainer, *start.model, output.path());
  const RunParts parts{options, front, source, started, *data, output, trainer};
  const std::unique_ptr<Goal> goal = chosen_goal(parts, state, start.key());
  const Json log = TrainingLoop{parts, *goal, state}.run();

  Json result{{"format", run_format},
              {"plan", plan_json(plan, source.model())},
              {"measured", station.measured(*device)}};
  team.lead([&] {
    write_json(output.path() / run_file, result);
    if (prefers) remove(output.path() / reference_file);
    output.release();
  });
  front.say(fmt::format("Saved the {} in {}.", source.model().lora ? "adapter" : "model",
                        output.path().string()));
  result["output_dir"] = output.path().string();
  result["metrics"] = log;
  return result;
}

Json train(const Options& options, Front& front, Network& network) {
  Station station{front, network};
  return train_at(station, options);
}

}  // namespace longtune
