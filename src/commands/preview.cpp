#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/text.h"
#include "inputs/run_data.h"

namespace longtune {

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
      const int64_t counting = sample.length - std::ranges::count(tokens.labels, no_label);
      const char* use = settings.pools()                       ? "pooled"
                        : settings.masks() && !data->is_masked ? "open to masking"
                                                               : "trained on";
      services.reporter.say(fmt::format("\nA sample of {}, of which the {} in ⟦ ⟧ are {}:",
                                        counted(sample.length, "token"), grouped(counting), use));
      services.tokenizer.show_sample(tokens, source.tokenizer_folder());
      if (settings.output.returns_details)
        samples.push_back({{"input_ids", tokens.ids}, {"labels", tokens.labels}});
    }
  }
  return {{"samples", samples}};
}

}  // namespace longtune
