#pragma once

#include <vector>

#include "model/architecture.h"
#include "model/packing_room.h"
#include "model/weight_bank.h"

namespace longtune {

// One rank's part of a model, with the memory for its weights. A trainer and a generator only
// borrow it, so both can use the same values.
class ModelWeights {
 public:
  struct Spec {
    const Architecture& model;  // the whole model
    Precision precision;
    Layout layout;  // Without a backward pass, all weights are frozen.
    // If so, each data-parallel rank has a copy of the weights, and no transfer slot holds experts.
    // Otherwise the data- and context-parallel ranks each store a shard, as in ZeRO-3.
    bool only_generates = false;
    bool keeps_starting_version = false;
  };

  ModelWeights(Device& device, const Spec& spec);
  ModelWeights(const ModelWeights&) = delete;
  ModelWeights& operator=(const ModelWeights&) = delete;

  Device& device() const { return device_; }
  // This rank's partition.
  const Architecture& model() const { return *model_; }

  WeightBank& vocabulary() { return vocabulary_; }
  WeightBank& layers() { return layers_; }
  WeightBank& final_norm() { return final_norm_; }
  std::vector<WeightBank*> banks() { return {&vocabulary_, &layers_, &final_norm_}; }

  // For weights that have just been loaded.
  void keep_as_starting_version();

 private:
  WeightBank::Room room_for_layers(const Spec& spec) const;
  WeightBank::Room room_outside_layers(const Spec& spec) const;

  Device& device_;
  std::shared_ptr<const Architecture> model_;
  Group shards_;
  WeightBank vocabulary_;
  WeightBank layers_;
  WeightBank final_norm_;
  PackingRoom packing_room_;
};

// While this lives, passes through the model use that version of the trained weights.
class VersionInUse {
 public:
  VersionInUse(ModelWeights& weights, Version version) : banks_(weights.banks()) { use(version); }
  VersionInUse(const VersionInUse&) = delete;
  VersionInUse& operator=(const VersionInUse&) = delete;
  ~VersionInUse() { use(Version::current); }

 private:
  void use(Version version) const {
    for (WeightBank* bank : banks_) bank->use(version);
  }

  std::vector<WeightBank*> banks_;
};

}  // namespace longtune
