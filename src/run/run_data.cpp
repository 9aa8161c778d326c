#include "run/run_data.h"

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"

namespace longtune {
namespace {

DataRules chosen_rules(const Options& options, const ModelConfig& model) {
  DataRules rules{model.vocabulary, options.optional_integer("max_length")};
  if (options.text("truncation_mode") == "keep_end") rules.truncation = Truncation::keep_end;
  rules.pairs = options.call().is_among(preferring);
  rules.max_prompt_length = chosen_prompt_length(options);
  if (options.flag("packing")) {
    if (!rules.max_length) refuse("--packing needs --max_length: the tokens in a packed row.");
    rules.packing =
        options.text("packing_strategy") == "wrapped" ? Packing::wrapped : Packing::best_fit;
  }
  return rules;
}

Dataset hold_out(Dataset& all, const Options& options, Front& front) {
  const uint64_t seed = derive(static_cast<uint64_t>(options.integer("seed")), "hold out");
  const bool pairs = options.call().is_among(preferring);
  Dataset held =
      pairs ? all.hold_out_prompts(seed, chosen_prompt_length(options)) : all.hold_out(seed);
  if (held.units() == 0) {
    refuse("Evaluation needs data, and one {} cannot be split. Give --eval_dataset_name.",
           pairs ? "prompt" : "row");
  }
  front.say(fmt::format("The data has no test split, so evaluation holds out {} of its {}.",
                        held.units(), counted(all.units() + held.units(), "row")));
  return held;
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
  std::optional<Dataset> first = read(Front::Split::training, "The training data");
  if (!first) return {};
  RunData data{std::move(*first), {}};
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
  std::string strategy = options.has("eval_dataset_name") ? "epoch" : "no";
  if (options.has("eval_steps")) strategy = "steps";
  if (options.has("eval_strategy")) strategy = options.text("eval_strategy");
  return strategy == "no" && options.flag("do_eval") ? "end" : strategy;
}

std::optional<int64_t> chosen_prompt_length(const Options& options) {
  constexpr int64_t usual_in_self_play = 512;
  const std::optional<int64_t> whole = options.optional_integer("max_length");
  const std::optional<int64_t> prompt = options.optional_integer("max_prompt_length");
  if (prompt && whole && prompt >= whole) {
    refuse("--max_prompt_length {} leaves no room for an answer within --max_length {}.", *prompt,
           *whole);
  }
  if (prompt && !whole)
    refuse("--max_prompt_length says how to cut a pair to --max_length. Give that too.");
  if (prompt || options.command() != Command::spin) return prompt;
  return std::min(usual_in_self_play, *whole / 2);
}

}  // namespace longtune
