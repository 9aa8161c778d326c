#include "commands/spin.h"
#include "options/option_value.h"

#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "commands/spin_record.h"
#include "commands/training.h"
#include "core/random.h"
#include "core/text.h"
#include "inputs/model_files.h"
#include "inputs/model_identity.h"
#include "inputs/resumer.h"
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
  SelfPlay(RankContext& rank_context, const Options& options, Path folder)
      : rank_context_(rank_context),
        options_(options),
        folder_(std::move(folder)),
        names_the_model_(options.has("model_name_or_path") &&
                         !adapter_named_as_model(options, rank_context.front())) {}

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
    rank_context_.front().say(
        fmt::format("Iteration {}, of 0 to {}.", iteration, options_.integer("iterations") - 1));
    if (!keeps_pairs && has_model_for(iteration))
      generate_pairs(iteration, Front::Split::training, training_file);
    if (finished) return true;
    if (!keeps_pairs && evaluation_strategy(options_) != "no" && has_model_for(iteration))
      generate_pairs(iteration, Front::Split::evaluation, "test.jsonl");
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
        rank_context_.front().warn(
            fmt::format("{} has gone, so iteration {} has only its own pairs.",
                        data_of(recent).string(), iteration));
      }
    }
    Options stage = starting_at(iteration, training_stage(options_, iteration));
    stage = stage.with({{"eval_strategy", evaluation_strategy(options_)},
                        {"dataset_mixer", sources},
                        {"dataset_train_split", "train"},
                        {"output_dir", model_of(iteration).string()},
                        {"overwrite_output_dir", true},
                        {"resume_from_checkpoint", "auto"}});
    for (const char* name : {"dataset_name", "dataset_config", "dataset_test_split",
                             "dataset_splits", "eval_dataset_name", "dataset_columns"}) {
      stage.settle(name, nullptr);
    }
    rank_context_.front().begin(json_text(stage.json()));
    train_at(rank_context_, stage);
  }

  Path folder_of(int64_t iteration) const {
    return folder_ / fmt::format("{}{}", iteration_prefix, iteration);
  }
  Path data_of(int64_t iteration) const { return folder_of(iteration) / "data"; }

  Options starting_at(int64_t iteration, const Options& stage) const {
    if (iteration == 0) return stage;
    const std::string last = model_of(iteration - 1).string();
    const Options same_model = stage.with({{"rope_scaling", nullptr}});
    const Options no_model = same_model.with(
        {{"model_name_or_path", nullptr}, {"model_revision", nullptr}, {"subfolder", nullptr}});
    if (!exists(Path{last} / adapter_config_file))
      return no_model.with({{"model_name_or_path", last}});
    // Unless the options name the model itself, the last adapter says where it is.
    return (names_the_model_ ? same_model : no_model).with({{"adapter", last}});
  }

  void generate_pairs(int64_t iteration, Front::Split split, std::string_view name) const {
    const uint64_t key = derive(derive(options_.integer("seed"), name), iteration);
    const Options stage =
        starting_at(iteration, generation_stage(options_))
            .with({{"output_file", (data_of(iteration) / name).string()}, {"seed", key >> 11U}});
    rank_context_.front().begin(json_text(stage.json()));
    if (answer_all(rank_context_, stage, split).is_null() && split == Front::Split::training) {
      refuse("Name the data with --dataset_name.");
    }
  }

  RankContext& rank_context_;
  const Options& options_;
  Path folder_;
  bool names_the_model_;
};

// Both stages must fit, and the data be sound, before anything is written. Returns what a resumed
// run must share with this one.
SpinRecord checked_start(RankContext& rank_context, const Options& options, ModelSource& source) {
  Front& front = rank_context.front();
  const Options answers = generation_stage(options).with({{"output_file", "/dev/null"}});
  front.begin(json_text(answers.json()));
  const ModelSource answering_model = source.for_stage(answers);
  const auto checked_prompts = [&](Front::Split split) {
    auto prompts = read_prompts(answers, answering_model, front, rank_context.collectives(), split);
    if (!prompts) return prompts;
    const Demand demand = answer_demand(answers, answering_model, &*prompts);
    Planning{answers, answering_model, demand, rank_context.hardware(options)}.fitting_plan();
    return prompts;
  };
  const auto prompts = checked_prompts(Front::Split::training);
  if (!prompts) refuse("Name the data with --dataset_name.");
  if (evaluation_strategy(options) != "no") checked_prompts(Front::Split::evaluation);

  const Options steps = training_stage(options, 0);
  const Demand longest = step_demand(steps, nullptr, chosen_batch_size(steps));
  Planning{steps, source, longest, rank_context.hardware(options)}.fitting_plan();
  rank_context.hold(source);
  const std::optional<StoredTensors> adapter = source.open_adapter();
  const StoredModel weights = source.open_model();
  Json start{{"prompts", prompts->ids.fingerprint()},
             {"model config", derive(0, json_text(source.config()))},
             {"model weights", weights.first_bytes_fingerprint()},
             {"adapter", adapter ? adapter->first_bytes_fingerprint() : 0},
             {"method", source.method()}};
  for (const auto name : options_that_change_answers(Command::spin, {Through::sampling}))
    start[fmt::format("--{}", name)] = options.at(name);
  return {start, model_identity(answering_model, weights, rank_context.collectives()),
          resumer_of(front).template_date()};
}

// Refuses a change. Rows that are tokenized differently since the first release are none.
void go_on_from(SpinRecord earlier, SpinRecord& record, const SelfPlay& self_play,
                RankContext& rank_context, const Path& folder) {
  const HostCollectives collectives = rank_context.collectives();
  const auto was_mended = [&](Front::Split split) {
    return earlier.token_rules != todays_token_rules &&
           collectives.any(collectives.leads() &&
                           resumer_of(rank_context.front()).was_mended(split));
  };
  const bool has_other_prompts = was_mended(Front::Split::training);
  const bool is_mended = has_other_prompts || was_mended(Front::Split::evaluation);
  if (has_other_prompts) earlier.start["prompts"] = record.start["prompts"];
  if (const std::string change = first_change(earlier, record); !change.empty())
    refuse("The self-play in {} cannot be resumed with a change of {}.", folder.string(), change);
  record.kept_iterations = is_mended ? self_play.iterations_in_training() : earlier.kept_iterations;
  if (!is_mended) return;
  rank_context.front().say(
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
        rank_context.front().warn(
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
void keep_inputs_out(const Path& folder, std::vector<Path> inputs, const Options& options) {
  for (const char* name : {"dataset_name", "eval_dataset_name", "chat_template_path"}) {
    if (options.has(name)) inputs.emplace_back(options.text(name));
  }
  for (const auto& source : options.at("dataset_mixer").items()) inputs.emplace_back(source.key());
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

Options training_stage(const Options& options, int64_t iteration) {
  const int64_t iterations = options.optional_integer("iterations").value_or(1);
  Json changes;
  for (const char* name : {"learning_rate", "beta"}) {
    const Json& values = options.at(name);
    if (values.size() > 1 && std::ssize(values) < iterations) {
      refuse("--{} has {} values for {}. Give one, or one for each.", name, values.size(),
             counted(iterations, "iteration"));
    }
    changes[name] = values.at(values.size() > 1 ? iteration : 0);
  }
  return options.with(changes);
}

// What the user has fixed of the layout is for training.
Options generation_stage(const Options& options) {
  return options.with({{"batch_size", options.integer("generation_batch_size")},
                       {"use_peft", false},
                       {"min_p", 0},
                       {"repetition_penalty", 1},
                       {"layout", nullptr},
                       {"context_parallel", nullptr},
                       {"tensor_parallel", nullptr}});
}

Json spin(const Options& options, Front& front, Network& network) {
  RankContext rank_context{front, network};
  if (!options.has("iterations")) return train_at(rank_context, training_stage(options, 0));
  const std::string resume = options.text("resume_from_checkpoint");
  if (!resume.empty() && resume != "auto" && !as_flag(resume)) {
    refuse(
        "With --iterations, --resume_from_checkpoint takes true or auto, and goes on where the run "
        "stood.");
  }
  ModelSource source{training_stage(options, 0), front};
  const std::vector<Path> inputs = source.folders();
  OutputFolder output{options, inputs, rank_context.collectives(), spin_file};
  keep_inputs_out(output.path(), inputs, options);
  const bool resumes = rank_context.collectives().any(output.resumes_here());
  const std::optional<SpinRecord> earlier =
      resumes ? std::optional{read_spin_record(output.path())} : std::nullopt;
  if (earlier && !earlier->template_date.empty())
    resumer_of(front).set_template_date(earlier->template_date);
  SpinRecord record = checked_start(rank_context, options, source);
  const SelfPlay self_play{rank_context, options, output.path()};
  const int64_t iterations = options.integer("iterations");
  if (earlier) go_on_from(*earlier, record, self_play, rank_context, output.path());
  if (!resumes && !options.flag("overwrite_output_dir")) refuse_foreign_iterations(output.path());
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
  output.save_result(front, [&](const Path& folder) {
    rank_context.collectives().lead([&] { gather_result(folder, self_play, iterations); });
  });
  output.release();
  front.say(fmt::format("Saved the last iteration's result in {}.", output.path().string()));
  Json result = read_json(self_play.model_of(iterations - 1) / run_file);
  result["output_dir"] = output.path().string();
  if (!options.flag("returns_details")) return result;
  Json& metrics = result["metrics"] = Json::array();
  each_logged(output.path(), [&](Json& line) { metrics.push_back(std::move(line)); });
  return result;
}

}  // namespace longtune
