#include "commands/spin.h"

#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "commands/spin_record.h"
#include "commands/training.h"
#include "core/random.h"
#include "core/text.h"
#include "inputs/model_files.h"
#include "inputs/model_identity.h"
#include "options/settings_json.h"
#include "outputs/output_folder.h"
#include "session/generation_session.h"

namespace longtune {
namespace {

constexpr std::string_view iteration_prefix = "iteration-";
constexpr std::string_view training_file = "train.jsonl";

bool is_an_iteration(const Path& entry) {
  const std::string name = entry.filename().string();
  return name.starts_with(iteration_prefix) &&
         name.find_first_not_of("0123456789", iteration_prefix.size()) == std::string::npos;
}

// Iteration t keeps its pairs in iteration-t/data, and the run that trains on them in
// iteration-t/model.
class SelfPlay {
 public:
  SelfPlay(RankContext& rank_context, const Settings& settings, Path folder)
      : rank_context_(rank_context),
        settings_(settings),
        folder_(std::move(folder)),
        names_the_model_(settings.model.name &&
                         !adapter_named_as_model(settings.model, rank_context.services().hub)) {}

  Path model_of(int64_t iteration) const { return folder_of(iteration) / "model"; }

  bool has_begun(int64_t iteration) const { return exists(folder_of(iteration)); }

  bool has_model_for(int64_t iteration) const {
    return iteration == 0 || is_finished(iteration - 1);
  }

  // Those have all their pairs.
  int64_t iterations_in_training() const {
    int64_t count = 0;
    while (exists(model_of(count))) ++count;
    return rank_context_.collectives().share(count).front();
  }

  // Whatever an earlier run has finished is left as it is. The first pairs are held against the
  // data even then, unless the iteration `keeps_pairs`. False if files that it needs have gone.
  bool play(int64_t iteration, bool keeps_pairs) const {
    const bool finished = is_finished(iteration);
    if (finished && iteration > 0) return true;
    rank_context_.reporter().say(
        fmt::format("Iteration {}, of 0 to {}.", iteration, *settings_.self_play.iterations - 1));
    if (!keeps_pairs && has_model_for(iteration))
      generate_pairs(iteration, DataSplit::training, training_file);
    if (finished) return true;
    if (!keeps_pairs && settings_.evaluates() && has_model_for(iteration))
      generate_pairs(iteration, DataSplit::evaluation, "test.jsonl");
    if (!has_model_for(iteration) ||
        !rank_context_.collectives().any(exists(data_of(iteration) / training_file)))
      return false;
    train(iteration);
    return true;
  }

 private:
  bool is_finished(int64_t iteration) const {
    return rank_context_.collectives().any(exists(model_of(iteration) / run_file));
  }

  void train(int64_t iteration) const {
    Json sources;
    for (int64_t recent = std::max<int64_t>(iteration - 1, 0); recent <= iteration; ++recent) {
      if (recent == iteration || rank_context_.collectives().any(exists(data_of(recent)))) {
        sources[absolute(data_of(recent)).string()] = 1;
      } else if (rank_context_.collectives().leads()) {
        rank_context_.reporter().warn(
            fmt::format("{} has gone, so iteration {} has only its own pairs.",
                        data_of(recent).string(), iteration));
      }
    }
    Settings stage = starting_at(iteration, training_stage(settings_, iteration));
    stage.data.origin = {.train_split = "train", .mixer = std::make_shared<const Json>(sources)};
    stage.evaluation.strategy = settings_.evaluation_interval().strategy;
    stage.output.folder = model_of(iteration);
    stage.output.overwrites_folder = true;
    stage.output.resume = {.from = Resume::From::newest_if_any};
    rank_context_.services().control.begin(stage);
    train_at(rank_context_, stage);
  }

  Path folder_of(int64_t iteration) const {
    return folder_ / fmt::format("{}{}", iteration_prefix, iteration);
  }
  Path data_of(int64_t iteration) const { return folder_of(iteration) / "data"; }

  Settings starting_at(int64_t iteration, Settings stage) const {
    if (iteration == 0) return stage;
    const Path last = model_of(iteration - 1);
    const bool is_adapter = exists(last / adapter_config_file);
    ModelSettings& model = stage.model;
    model.rope_scaling = nullptr;  // The last result has it already.
    // Unless the options name the model itself, the last adapter says where it is.
    if (!is_adapter || !names_the_model_)
      model.name = model.revision = model.subfolder = std::nullopt;
    if (is_adapter) {
      model.adapter = last.string();
    } else {
      model.name = last.string();
    }
    return stage;
  }

  void generate_pairs(int64_t iteration, DataSplit split, std::string_view name) const {
    const uint64_t key = derive(derive(settings_.seed, name), iteration);
    Settings stage = starting_at(iteration, generation_stage(settings_));
    stage.output.file = data_of(iteration) / name;
    stage.seed = key >> 11U;
    rank_context_.services().control.begin(stage);
    if (answer_all(rank_context_, stage, split).is_null() && split == DataSplit::training) {
      refuse("Name the data with --dataset_name.");
    }
  }

  RankContext& rank_context_;
  const Settings& settings_;
  Path folder_;
  bool names_the_model_;
};

// Both stages must fit, and the data be sound, before anything is written. Returns what a resumed
// run must share with this one.
SpinRecord checked_start(RankContext& rank_context, const Settings& settings, ModelSource& source) {
  const Services& services = rank_context.services();
  Settings answers = generation_stage(settings);
  answers.output.file = "/dev/null";
  services.control.begin(answers);
  const ModelSource answering_model = source.for_stage(answers);
  const auto checked_prompts = [&](DataSplit split) {
    auto prompts =
        read_prompts(answers, answering_model, services, rank_context.collectives(), split);
    if (!prompts) return prompts;
    const Demand demand = answer_demand(answers, answering_model, &*prompts);
    Planning{answers, answering_model, demand, rank_context.hardware(settings)}.fitting_plan();
    return prompts;
  };
  const auto prompts = checked_prompts(DataSplit::training);
  if (!prompts) refuse("Name the data with --dataset_name.");
  if (settings.evaluates()) checked_prompts(DataSplit::evaluation);

  const Settings steps = training_stage(settings, 0);
  const Demand longest = step_demand(steps, nullptr, chosen_batch_size(steps));
  Planning{steps, source, longest, rank_context.hardware(settings)}.fitting_plan();
  rank_context.hold(source);
  const std::optional<StoredTensors> adapter = source.open_adapter();
  const StoredModel weights = source.open_model();
  Json start{{"prompts", prompts->ids.fingerprint()},
             {"model config", derive(0, json_text(source.config()))},
             {"model weights", weights.first_bytes_fingerprint()},
             {"adapter", adapter ? adapter->first_bytes_fingerprint() : 0},
             {"method", source.method()}};
  const Json sampling = sampling_options(settings);
  for (const auto& option : sampling.items()) start["--" + option.key()] = option.value();
  return {start, model_identity(answering_model, weights, rank_context.collectives()),
          services.data.template_date()};
}

// Refuses a change. Rows that are tokenized differently since the first release are none.
void go_on_from(SpinRecord earlier, SpinRecord& record, const SelfPlay& self_play,
                RankContext& rank_context, const Path& folder) {
  const HostCollectives collectives = rank_context.collectives();
  const auto was_mended = [&](DataSplit split) {
    return earlier.token_rules != todays_token_rules &&
           collectives.any(collectives.leads() && rank_context.services().data.was_mended(split));
  };
  const bool has_other_prompts = was_mended(DataSplit::training);
  const bool is_mended = has_other_prompts || was_mended(DataSplit::evaluation);
  if (has_other_prompts) earlier.start["prompts"] = record.start["prompts"];
  if (const std::string change = first_change(earlier, record); !change.empty())
    refuse("The self-play in {} cannot be resumed with a change of {}.", folder.string(), change);
  record.kept_iterations = is_mended ? self_play.iterations_in_training() : earlier.kept_iterations;
  if (!is_mended) return;
  rank_context.reporter().say(
      "An earlier longtune began this self-play, and tokenized some of these rows differently. The "
      "pairs that it made are kept, and new ones come from today's tokens.");
}

// The folder may be removed or moved meanwhile. A stage then makes its own part again, and the rest
// is made again here.
void play_all(const SelfPlay& self_play, int64_t iterations, SpinRecord& record,
              RankContext& rank_context, const Path& folder) {
  const auto restore_record = [&] {
    if (rank_context.collectives().leads() && exists(folder) && !exists(folder / spin_file))
      write_spin_record(folder, record);
  };
  // A stage that is just starting fails. Several ranks cannot go on together after that.
  const auto play_or_lose = [&](int64_t iteration) {
    try {
      return self_play.play(iteration, iteration < record.kept_iterations);
    } catch (const Error& error) {
      const bool is_alone = rank_context.collectives().rank().count == 1;
      if (error.failure() == Failure::input && is_alone && !self_play.has_model_for(iteration))
        return false;
      throw;
    }
  };
  try {
    for (int64_t iteration = 0; iteration < iterations; restore_record()) {
      if (play_or_lose(iteration)) {
        ++iteration;
        continue;
      }
      if (rank_context.collectives().leads()) {
        rank_context.reporter().warn(
            fmt::format("Earlier work has gone from {}, and is done again.", folder.string()));
      }
      iteration = record.kept_iterations = 0;
    }
  } catch (const Error&) {
    restore_record();  // Without it, the run could not be resumed.
    throw;
  }
}

// A fresh start removes the folder's iterations.
void keep_inputs_out(const Path& folder, std::vector<Path> inputs, const Settings& settings) {
  const DataOrigin& data = settings.data.origin;
  for (const auto& name : {data.name, data.evaluation_name, settings.model.chat_template}) {
    if (name) inputs.emplace_back(*name);
  }
  if (data.mixer) {
    for (const auto& source : data.mixer->items()) inputs.emplace_back(source.key());
  }
  for (const Path& input : inputs) {
    const Path within =
        weakly_canonical(absolute(input)).lexically_relative(weakly_canonical(absolute(folder)));
    if (within.empty() || !is_an_iteration(*within.begin())) continue;
    refuse("--output_dir {} holds {}, which is read. Name another folder.", folder.string(),
           input.string());
  }
}

// With --resume_from_checkpoint auto, they would go although nobody asked for it.
void refuse_foreign_iterations(const Path& folder) {
  if (!exists(folder)) return;
  for (const Path& entry : std::filesystem::directory_iterator{folder}) {
    if (!is_an_iteration(entry)) continue;
    refuse("--output_dir {} holds {}. Name another folder, or add --overwrite_output_dir.",
           folder.string(), entry.filename().string());
  }
}

void remove_iterations(const Path& folder) {
  for (const Path& entry : std::vector<Path>{std::filesystem::directory_iterator{folder}, {}}) {
    if (is_an_iteration(entry)) remove_all(entry);
  }
}

// The last iteration's result, and all their logs.
void gather_result(const Path& folder, const SelfPlay& self_play, int64_t iterations) {
  for (const Path& file : std::filesystem::directory_iterator{self_play.model_of(iterations - 1)}) {
    if (belongs_to_a_result(file) || file.extension() == ".py")
      std::filesystem::copy(file, folder / file.filename());
  }
  const File log{folder / metrics_file, File::Mode::create};
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    each_logged(self_play.model_of(iteration), [&](Json& line) {
      line["iteration"] = iteration;
      log.append(json_text(line) + "\n");
    });
  }
  log.sync();
}

}  // namespace

Settings training_stage(const Settings& settings, int64_t iteration) {
  const int64_t iterations = settings.self_play.iterations.value_or(1);
  const auto value_now = [&](std::string_view option, const std::vector<double>& values) {
    if (values.size() > 1 && std::ssize(values) < iterations) {
      refuse("--{} has {} values for {}. Give one, or one for each.", option, values.size(),
             counted(iterations, "iteration"));
    }
    return values.at(values.size() > 1 ? iteration : 0);
  };
  Settings stage = settings;
  stage.self_play.is_training_stage = true;
  stage.schedule.learning_rate = value_now("learning_rate", settings.self_play.learning_rates);
  stage.preference.beta = value_now("beta", settings.self_play.betas);
  return stage;
}

Settings generation_stage(const Settings& settings) {
  Settings stage = settings;
  stage.batch.size = settings.self_play.generation_batch_size;
  stage.lora.enabled = {.value = false, .given = true};
  stage.sampling.min_p = 0;
  stage.sampling.repetition_penalty = 1;
  stage.layout = {};  // What the user has fixed of it is for training.
  return stage;
}

Json spin(const Settings& settings, const Services& services, Network& network) {
  RankContext rank_context{services, network};
  if (!settings.self_play.iterations) return train_at(rank_context, training_stage(settings, 0));
  if (settings.output.resume.from == Resume::From::folder) {
    refuse(
        "With --iterations, --resume_from_checkpoint takes true or auto, and goes on where the run "
        "stood.");
  }
  ModelSource source{training_stage(settings, 0), services};
  const std::vector<Path> inputs = source.folders();
  OutputFolder output{settings.output, inputs, rank_context.collectives(), spin_file};
  keep_inputs_out(output.path(), inputs, settings);
  const bool resumes = rank_context.collectives().any(output.resumes_here());
  const std::optional<SpinRecord> earlier =
      resumes ? std::optional{read_spin_record(output.path())} : std::nullopt;
  if (earlier && !earlier->template_date.empty())
    services.data.set_template_date(earlier->template_date);
  SpinRecord record = checked_start(rank_context, settings, source);
  const SelfPlay self_play{rank_context, settings, output.path()};
  const int64_t iterations = *settings.self_play.iterations;
  if (earlier) go_on_from(*earlier, record, self_play, rank_context, output.path());
  if (!resumes && !settings.output.overwrites_folder) refuse_foreign_iterations(output.path());
  if (resumes && self_play.has_begun(iterations)) {
    refuse("The self-play in {} has gone past {}. Raise --iterations.", output.path().string(),
           counted(iterations, "iteration"));
  }
  output.claim(resumes ? std::numeric_limits<int64_t>::max() : 0);
  rank_context.collectives().lead([&] {
    if (!resumes) remove_iterations(output.path());
    write_spin_record(output.path(), record);
  });
  play_all(self_play, iterations, record, rank_context, output.path());
  output.save_result(services.reporter, [&](const Path& folder) {
    rank_context.collectives().lead([&] { gather_result(folder, self_play, iterations); });
  });
  output.release();
  services.reporter.say(
      fmt::format("Saved the last iteration's result in {}.", output.path().string()));
  Json result = read_json(self_play.model_of(iterations - 1) / run_file);
  result["output_dir"] = output.path().string();
  if (!settings.output.returns_details) return result;
  Json& metrics = result["metrics"] = Json::array();
  each_logged(output.path(), [&](Json& line) { metrics.push_back(std::move(line)); });
  return result;
}

}  // namespace longtune
