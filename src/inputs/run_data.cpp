#include "inputs/run_data.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "inputs/encoding.h"
#include "inputs/token_cache.h"

namespace longtune {
namespace {

constexpr int64_t usual_block = 512;

RowKind row_kind(const Options& options) {
  if (options.call().is_among(preferring)) return RowKind::pair;
  if (options.command() == Command::encode) return RowKind::text;
  return pools(options) ? RowKind::contrast : RowKind::sample;
}

int64_t rows_without_a_negative(const Dataset& data) {
  int64_t count = 0;
  for (int64_t unit = 0; unit < data.units(); ++unit) count += data.samples_in(unit) < 3 ? 1 : 0;
  return count;
}

DataRules chosen_rules(const Options& options, const ModelConfig& model, bool is_masked) {
  DataRules rules{model.vocabulary, options.optional_integer("max_length")};
  if (options.text("truncation_mode") == "keep_end") rules.truncation = Truncation::keep_end;
  rules.kind = row_kind(options);
  rules.max_prompt_length = chosen_prompt_length(options);
  if (options.flag("packing")) {
    if (!rules.max_length) refuse("--packing needs --max_length: the tokens in a packed row.");
    rules.packing =
        options.text("packing_strategy") == "wrapped" ? Packing::wrapped : Packing::best_fit;
  }
  if (masks(options) && !is_masked) {
    rules.packing = Packing::wrapped;
    rules.max_length = rules.max_length.value_or(usual_block);
  }
  return rules;
}

Dataset hold_out(Dataset& all, const Options& options, Front& front) {
  const uint64_t seed = derive(static_cast<uint64_t>(options.integer("seed")), "hold out");
  const bool pairs = options.call().is_among(preferring);
  Dataset held = pairs ? all.hold_out_prompts(seed, chosen_prompt_length(options))
                       : all.hold_out(seed, pools(options) ? 2 : 1);
  if (held.units() == 0) {
    refuse("Evaluation needs data, and {} cannot be split. Give --eval_dataset_name.",
           pairs ? "one prompt" : counted(all.units(), "row"));
  }
  front.say(fmt::format("The data has no test split, so evaluation holds out {} of its {}.",
                        held.units(), counted(all.units() + held.units(), "row")));
  return held;
}

Dataset first_share_of(const Dataset& all, const Options& options, Front& front) {
  const auto parts = options.at("data_split").get<std::vector<double>>();
  const double share = parts[0] > 0 ? parts[0] / std::reduce(parts.begin(), parts.end()) : 0;
  const int64_t count = std::llround(share * static_cast<double>(all.units()));
  if (count == 0)
    refuse("--data_split leaves none of the {} to train on.", counted(all.units(), "row"));
  front.say(fmt::format("--data_split trains on {} of the {}.", grouped(count),
                        counted(all.units(), "row")));
  return all.drawn(count, derive(options.integer("seed"), "split"));
}

// The first row of all says whether the data is masked already.
class SplitReader {
 public:
  SplitReader(const Options& options, const ModelSource& source, Front& front,
              const HostCollectives& collectives)
      : options_(options), source_(source), front_(front), collectives_(collectives) {}

  bool is_masked() const { return is_masked_.value_or(false); }

  std::optional<Dataset> read(Front::Split split, std::string_view name) {
    const auto check = [&](const RowView& row) { DatasetBuilder{rules_for(row)}.add(row); };
    const auto file =
        TokenSource{front_, collectives_, split, source_.tokenizer_folder(), check}.open();
    if (!file) return {};
    std::optional<DatasetBuilder> builder;
    file->each_row([&](const RowView& row) {
      (builder ? *builder : builder.emplace(rules_for(row), file)).add(row);
    });
    if (!builder) refuse("{} has no rows. {}", name, file->notes());
    if (!file->notes().empty()) front_.say(file->notes());
    Dataset dataset = builder->finish(name);
    front_.say(builder->summary(name, dataset));
    return dataset;
  }

 private:
  const DataRules& rules_for(const RowView& row) {
    if (!is_masked_)
      rules_ = chosen_rules(options_, source_.model().config, is_masked_.emplace(row.is_masked));
    if (row.is_masked == is_masked_) return rules_;
    refuse("{}: some rows bring 'labels' and some do not. Give them to all or none.", row.place);
  }

  const Options& options_;
  const ModelSource& source_;
  Front& front_;
  HostCollectives collectives_;
  std::optional<bool> is_masked_;
  DataRules rules_;
};

}  // namespace

std::optional<RunData> read_data(const Options& options, const ModelSource& source, Front& front,
                                 const HostCollectives& collectives) {
  chosen_rules(options, source.model().config, false);  // A plan without data refuses the same.
  SplitReader reader{options, source, front, collectives};
  std::optional<Dataset> first = reader.read(
      Front::Split::training, options.call().is_among(training) ? "The training data" : "The data");
  if (!first) return {};
  RunData data{std::move(*first), {}, reader.is_masked()};
  if (evaluation_strategy(options) != "no") {
    data.evaluation = reader.read(Front::Split::evaluation, "The evaluation data");
    if (!data.evaluation) data.evaluation = hold_out(data.training, options, front);
    if (pools(options) && data.evaluation->samples().size() == 2)
      refuse(
          "The evaluation data has one row and no negative, so there is nothing to rank. Add "
          "rows.");
  }
  if (options.has("data_split")) data.training = first_share_of(data.training, options, front);
  return data;
}

Order chosen_order(const Options& options, const Dataset& data, int64_t batch_size) {
  std::optional<uint64_t> seed;
  if (options.flag("shuffle")) seed = options.integer("seed");
  const int64_t alone = row_kind(options) == RowKind::contrast ? rows_without_a_negative(data) : 0;
  if (alone > 0 && std::min(batch_size, data.units()) == 1) {
    refuse(
        "A batch would have no negative at all: it is one row, and the data has {} without "
        "'negative'. Give each a negative, or make a batch 2 rows or more.",
        counted(alone, "row"));
  }
  if (data.groups().empty()) return {{{0, data.units()}}, batch_size, seed, alone > 0 ? 2 : 1};
  Order order{data.groups(), batch_size, seed, batch_size};
  if (order.steps_per_epoch() > 0) return order;
  refuse("Each step takes its {} from one file, and no file has so many. Lower the batch size.",
         counted(batch_size, "row"));
}

int64_t evaluation_batch_size(const Options& options, const Dataset& data, int64_t batch_size) {
  constexpr int64_t most_ranked = 1024;
  return pools(options) ? divide_up(data.units(), divide_up(data.units(), most_ranked))
                        : batch_size;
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
