#include "session/starting_point.h"

#include "format/families/family.h"
#include "model/weight_check.h"
#include "train/checkpoint.h"

namespace longtune {

StartingPoint StartingPoint::of_source(ModelSource& source) {
  return {.model = source.open_model(), .adapter = source.open_adapter()};
}

StartingPoint StartingPoint::of_checkpoint(ModelSource& source, const Path& checkpoint) {
  const Architecture& architecture = source.model();
  StartingPoint start{.model = architecture.lora ? source.open_model()
                                                 : StoredModel{architecture.config.family->view(
                                                       StoredTensors::of_model(checkpoint))}};
  if (architecture.lora) {
    start.adapter = StoredTensors::of_file(checkpoint / adapter_file);
    check_adapter(architecture, *start.adapter);
  } else {
    check_model(architecture, start.model.tensors);
  }
  start.moments = StoredTensors::of_file(checkpoint / moments_file);
  return start;
}

}  // namespace longtune
