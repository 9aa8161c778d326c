#include "model/model_weights.h"

namespace longtune {
namespace {

Groups groups_on(const Device& device, const Layout& layout) {
  return {layout.mesh, device.network().rank().index};
}

ModelPartition partition_on(const Device& device, const Layout& layout) {
  const Groups groups = groups_on(device, layout);
  return {.tensor = {groups.tensor.index, groups.tensor.size},
          .pipeline = {groups.pipeline.index, groups.pipeline.size},
          .frozen = !layout.learns()};
}

}  // namespace

ModelWeights::ModelWeights(Device& device, const Spec& spec)
    : device_(device),
      model_(spec.model.partitioned(partition_on(device, spec.layout))),
      shards_(spec.sharded ? groups_on(device, spec.layout).shards : Group{}),
      vocabulary_({device, spec.precision, spec.layout, shards_}, model_.vocabulary_stages()),
      layers_({device, spec.precision, spec.layout, shards_, 2,
               std::min(spec.layout.resident_layers, model_.config.layer_count())},
              model_.layer_stages()),
      final_norm_({device, spec.precision, spec.layout, shards_}, model_.final_norm_stage()) {}

}  // namespace longtune
