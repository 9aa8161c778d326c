#include "run/spin.h"

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "core/text.h"
#include "run/answerer.h"
#include "run/commands.h"
#include "run/output_folder.h"
#include "run/training.h"

namespace longtune {
namespace {

// Marks a folder as one of self-play, and says what it started from.
constexpr std::string_view spin_file = "spin.json";
constexpr int64_t spin_format = 1;
constexpr std::string_view iteration_prefix = "iteration-";

// Iteration t keeps its pairs in iteration-t/data, and the run that trains on them in
// iteration-t/model.
class SelfPlay {
 public:
  SelfPlay(Station& station, const Options& options, const Path& folder)
      : station_(station), options_(options), folder_(folder) {}

  Path model_of(int64_t iteration) const { return folder_of(iteration) / "model"; }

  // Whatever an earlier run has finished is left as it is.
  void play(int64_t iteration) const {
    if (station_.team().any(exists(model_of(iteration) / run_file))) return;
    station_.front().say(
        fmt::format("Iteration {}, of 0 to {}.", iteration, options_.integer("iterations") - 1));
    generate_pairs(iteration, Front::Split::training, "train.jsonl");
    if (evaluation_strategy(options_) != "no")
      generate_pairs(iteration, Front::Split::evaluation, "test.jsonl");

    Json sources;
    for (int64_t recent = std::max<int64_t>(iteration - 1, 0); recent <= iteration; ++recent) {
      sources[absolute(data_of(recent)).string()] = 1;
    }
    Options stage = starting_at(iteration, training_stage(options_, iteration));
    stage = stage.with({{"eval_strategy", evaluation_strategy(options_)},
                        {"dataset_mixer", sources},
                        {"dataset_train_split", "train"},
                        {"output_dir", model_of(iteration).string()},
                        {"overwrite_output_dir", true},
                        {"resume_from_checkpoint", "auto"}});
    for (const char* name : {"dataset_name", "dataset_config", "dataset_test_split",
                             "dataset_splits", "eval_dataset_name"}) {
      stage.settle(name, nullptr);
    }
    station_.front().begin(json_text(stage.json()));
    train_at(station_, stage);
  }

 private:
  Path folder_of(int64_t iteration) const {
    return folder_ / fmt::format("{}{}", iteration_prefix, iteration);
  }
  Path data_of(int64_t iteration) const { return folder_of(iteration) / "data"; }

  Options starting_at(int64_t iteration, const Options& stage) const {
    if (iteration == 0) return stage;
    const std::string last = model_of(iteration - 1).string();
    if (exists(Path{last} / adapter_config_file))
      return stage.with({{"adapter", last}, {"rope_scaling", nullptr}});
    return stage.with(
        {{"model_name_or_path", last}, {"model_revision", nullptr}, {"rope_scaling", nullptr}});
  }

  void generate_pairs(int64_t iteration, Front::Split split, std::string_view name) const {
    const uint64_t key = derive(derive(options_.integer("seed"), name), iteration);
    const Options stage =
        starting_at(iteration, generation_stage(options_))
            .with({{"output_file", (data_of(iteration) / name).string()}, {"seed", key >> 11U}});
    station_.front().begin(json_text(stage.json()));
    if (answer_all(station_, stage, split).is_null() && split == Front::Split::training) {
      refuse("Name the data with --dataset_name.");
    }
  }

  Station& station_;
  const Options& options_;
  Path folder_;
};

// Both stages must fit, and the data be sound, before anything is written.
Json checked_start(Station& station, const Options& options) {
  Front& front = station.front();
  const Options answers = generation_stage(options).with({{"output_file", "-"}});
  front.begin(json_text(answers.json()));
  const ModelSource answering_model{answers, front};
  const auto prompts =
      read_prompts(answers, answering_model, front, station.team(), Front::Split::training);
  if (!prompts) refuse("Name the data with --dataset_name.");
  const Hardware& hardware = station.hardware(options);
  Planning{answers, answering_model, answer_demand(answers, answering_model, &*prompts), hardware}
      .fitting_plan();

  const Options steps = training_stage(options, 0);
  const ModelSource source{steps, front};
  const Demand longest = training_demand(steps, nullptr, chosen_batch_size(steps));
  if (!options.has("layout")) Planning{steps, source, longest, hardware}.fitting_plan();
  return {{"format", spin_format},
          {"prompts", prompts->ids.fingerprint()},
          {"model config", derive(0, json_text(source.config()))},
          {"method", source.model().lora ? "LoRA" : "full"},
          {"seed", options.integer("seed")}};
}

void take_folder(const OutputFolder& output, const Json& start) {
  const Path path = output.path() / spin_file;
  if (output.resumes_here()) {
    const Json earlier = read_json(path);
    for (const auto& item : start.items()) {
      if (earlier.is_object() && earlier.value(item.key(), Json{}) == item.value()) continue;
      refuse("The self-play in {} cannot be resumed with a change of {}.", output.path().string(),
             item.key());
    }
    return;
  }
  for (const Path& entry :
       std::vector<Path>{std::filesystem::directory_iterator{output.path()}, {}}) {
    const std::string name = entry.filename().string();
    if (name.starts_with(iteration_prefix) &&
        name.find_first_not_of("0123456789", iteration_prefix.size()) == std::string::npos) {
      remove_all(entry);
    }
  }
  write_json(path, start);
}

// The last iteration's result, and all their logs. Returns those.
Json gather_result(const Path& folder, const SelfPlay& self_play, int64_t iterations) {
  for (const Path& file : std::filesystem::directory_iterator{self_play.model_of(iterations - 1)}) {
    if (belongs_to_a_result(file)) copy_file(file, folder / file.filename());
  }
  Json log = Json::array();
  std::string text;
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    for (const Json& line : read_log(self_play.model_of(iteration))) {
      log.push_back(line);
      log.back()["iteration"] = iteration;
      text += json_text(log.back()) + "\n";
    }
  }
  write_text(folder / metrics_file, text);
  return log;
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
  Station station{front, network};
  if (!options.has("iterations")) return train_at(station, training_stage(options, 0));
  const std::string resume = options.text("resume_from_checkpoint");
  if (!resume.empty() && resume != "auto" && !as_flag(resume)) {
    refuse(
        "With --iterations, --resume_from_checkpoint takes true or auto, and goes on where the run "
        "stood.");
  }
  OutputFolder output{options, ModelSource{generation_stage(options), front}.folders(),
                      station.team(), spin_file};
  const Json start = checked_start(station, options);
  output.claim(0);
  station.team().lead([&] { take_folder(output, start); });

  const SelfPlay self_play{station, options, output.path()};
  const int64_t iterations = options.integer("iterations");
  for (int64_t iteration = 0; iteration < iterations; ++iteration) self_play.play(iteration);
  Json log;
  output.save_result([&](const Path& folder) {
    if (station.team().leads()) log = gather_result(folder, self_play, iterations);
  });
  front.say(fmt::format("Saved the last iteration's result in {}.", output.path().string()));
  Json result = read_json(self_play.model_of(iterations - 1) / run_file);
  result["output_dir"] = output.path().string();
  result["metrics"] = log;
  return result;
}

}  // namespace longtune
