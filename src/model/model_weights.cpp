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
      shards_(spec.only_generates ? Group{} : groups_on(device, spec.layout).shards),
      vocabulary_(room_outside_layers(spec), model_->vocabulary_stages()),
      layers_(room_for_layers(spec), model_->layer_stages()),
      final_norm_(room_outside_layers(spec), model_->final_norm_stage()),
      packing_room_(
          device,
          spec.layout.packs_weights ? layers_.frozen().stages_in_place() : std::vector<Tensor>{},
          spec.layout.learns() ? 2 : 1) {}

void ModelWeights::keep_as_starting_version() {
  for (WeightBank* bank : banks()) bank->keep_as_starting_version();
  device_.finish();
}

WeightBank::Room ModelWeights::room_for_layers(const Spec& spec) const {
  WeightBank::Room room = room_outside_layers(spec);
  room.slots = 2;
  if (spec.only_generates) room.most_fetched = Fetching::all_but_experts;
  room.resident_stages = std::min(spec.layout.resident_layers, model_->config.layer_count());
  room.replicated_stages = spec.layout.replicated_layers;
  return room;
}

// Nothing overlaps these stages' exchanges, so they are the first to be replicated.
WeightBank::Room ModelWeights::room_outside_layers(const Spec& spec) const {
  constexpr int64_t all = std::numeric_limits<int64_t>::max();
  return {.device = device_,
          .precision = spec.precision,
          .layout = spec.layout,
          .shards = shards_,
          .replicated_stages = spec.layout.replicated_layers > 0 ? all : 0,
          .keeps_starting_version = spec.keeps_starting_version};
}

}  // namespace longtune
