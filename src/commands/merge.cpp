#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/error.h"
#include "format/families/family.h"
#include "inputs/model_source.h"
#include "model/weight_check.h"
#include "outputs/output_folder.h"

namespace longtune {

Json merge(const Settings& settings, const Services& services) {
  if (!settings.model.adapter && !adapter_named_as_model(settings.model, services.hub))
    refuse("Name the adapter to merge with --adapter.");
  ModelSource source{settings, services};
  OutputFolder output{settings.output, source.folders(), HostCollectives{no_network()}};
  StoredModel model = source.open_model();
  model.merged.push_back({*source.model().lora, *source.open_adapter()});
  const DType dtype = *settings.model.dtype;

  std::vector<StoredTensor> entries;
  source.model().each_weight([&](const ModelStage& stage, const Weight& weight) {
    if (!weight.is_in_model()) return;
    entries.push_back({stage.name_in_model(weight), dtype, weight.shape});
  });
  std::ranges::copy(carried_tensors(source.model(), model.tensors, dtype),
                    std::back_inserter(entries));
  output.claim(0);
  output.save_result(services.reporter, [&](const Path& folder) {
    const StoredTensors merged =
        source.model().config.family->create_file(draft_of(folder / model_file), entries);
    for (const auto& [name, tensor] : merged.all()) model.at(name, tensor.shape).copy_to(tensor);
    publish(folder / model_file);
    source.describe_model(folder, dtype);
  });
  output.release();
  services.reporter.say(fmt::format("Saved the merged model in {}.", output.path().string()));
  return {{"output_dir", output.path().string()}};
}

}  // namespace longtune
