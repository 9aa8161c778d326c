#include "run/run_data.h"

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"

namespace longtune {
namespace {

DataRules chosen_rules(const Options& options, const ModelConfig& model) {
  DataRules rules{model.vocabulary, options.optional_integer("max_length")};
  if (options.text("truncation_mode") == "keep_end") rules.truncation = Truncation::keep_end;
  if (options.flag("packing")) {
    if (!rules.max_length) refuse("--packing needs --max_length: the tokens in a packed row.");
    rules.packing =
        options.text("packing_strategy") == "wrapped" ? Packing::wrapped : Packing::best_fit;
  }
  return rules;
}

Dataset hold_out(Dataset& training, const Options& options, Front& front) {
  constexpr int64_t one_in = 20;
  constexpr int64_t most = 256;
  if (training.units() < 2) {
    refuse("Evaluation needs data, and one row cannot be split. Give --eval_dataset_name.");
  }
  const int64_t count = std::clamp<int64_t>(training.units() / one_in, 1, most);
  front.say(fmt::format("The data has no test split, so evaluation holds out {} of its {}.", count,
                        counted(training.units(), "row")));
  return training.hold_out(count,
                           derive(static_cast<uint64_t>(options.integer("seed")), "hold out"));
}

std::optional<RunData> tokenize(const Options& options, const ModelSource& source, Front& front) {
  const DataRules rules = chosen_rules(options, source.model().config);
  const auto read = [&](Front::Split split, std::string_view name) -> std::optional<Dataset> {
    DatasetBuilder builder{rules};
    const auto add = [&](auto ids, auto labels, auto place) { builder.add(ids, labels, place); };
    if (!front.read_samples(split, source.tokenizer_folder(), add)) return {};
    Dataset dataset = builder.finish(name);
    front.say(builder.summary(name, dataset));
    return dataset;
  };
  std::optional<Dataset> training = read(Front::Split::training, "The training data");
  if (!training) return {};
  RunData data{std::move(*training), {}};
  if (evaluation_strategy(options) == "no") return data;
  data.evaluation = read(Front::Split::evaluation, "The evaluation data");
  if (!data.evaluation) data.evaluation = hold_out(data.training, options, front);
  return data;
}

}  // namespace

std::optional<RunData> read_data(const Options& options, const ModelSource& source, Front& front,
                                 const Team& team) {
  std::optional<RunData> data = team.leads() ? tokenize(options, source, front) : RunData{};
  if (team.any(!data)) return {};
  const auto hand_round = [&](auto& array) { team.broadcast(array); };
  data->training.each_array(hand_round);
  if (team.any(data->evaluation.has_value())) {
    (team.leads() ? *data->evaluation : data->evaluation.emplace()).each_array(hand_round);
  }
  return data;
}

std::string evaluation_strategy(const Options& options) {
  if (options.has("eval_strategy")) return options.text("eval_strategy");
  if (options.has("eval_steps")) return "steps";
  return options.has("eval_dataset_name") ? "epoch" : "no";
}

}  // namespace longtune
