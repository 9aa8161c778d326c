#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/text.h"
#include "inputs/run_data.h"

namespace longtune {
namespace {

std::string heading(const DataRow::Tokens& tokens, const Settings& settings, bool is_masked) {
  const int64_t length = std::ssize(tokens.ids);
  if (settings.reinforces())
    return fmt::format("A prompt of {}, which the model completes:", counted(length, "token"));
  const char* use = settings.pools()                 ? "pooled"
                    : settings.masks() && !is_masked ? "open to masking"
                                                     : "trained on";
  return fmt::format("A sample of {}, of which the {} in ⟦ ⟧ are {}:", counted(length, "token"),
                     grouped(length - std::ranges::count(tokens.labels, no_label)), use);
}

}  // namespace

Json preview(const Settings& settings, const Services& services) {
  constexpr int64_t most_shown = 4;
  const ModelSource source{settings, services};
  const std::optional<RunData> data =
      read_data(settings, source, services, HostCollectives{no_network()});
  if (!data) refuse("Name the data with --dataset_name.");
  const Dataset& dataset = data->training;
  Json samples = Json::array();
  int64_t count = 0;
  for (int64_t unit = 0; unit < dataset.units() && count < most_shown; ++unit) {
    for (const Sample& sample : dataset.samples_of({&unit, 1})) {
      if (count++ >= 2 * most_shown) break;
      DataRow::Tokens tokens{{sample.ids, sample.ids + sample.length},
                             {sample.labels, sample.labels + sample.length}};
      if (!settings.pools()) tokens.labels[0] = no_label;  // Nothing comes before it.
      services.reporter.say("\n" + heading(tokens, settings, data->is_masked));
      services.tokenizer.show_sample(tokens, source.tokenizer_folder());
      if (settings.output.returns_details)
        samples.push_back({{"input_ids", tokens.ids}, {"labels", tokens.labels}});
    }
  }
  return {{"samples", samples}};
}

}  // namespace longtune
