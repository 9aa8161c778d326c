#pragma once

#include "format/stored_model.h"
#include "train/optimizer.h"

namespace longtune {

// Moving weights and moments between files and their homes. Everything goes through one small
// buffer, so there is never a second copy, and each rank touches only its own shards.

void load_model(ModelWeights& weights, const StoredModel& files);
void load_adapter(ModelWeights& weights, const StoredTensors& file);
// As PEFT starts one: A uniform within 1 / sqrt(inputs), and B zero.
void start_adapter(ModelWeights& weights, uint64_t seed);
void load_moments(Optimizer& optimizer, const StoredTensors& file);

// The files, with the tensors that `save_trained` must carry along moved to a nameless file in
// `folder`. The model's own files may be overwritten during the run.
StoredModel set_carried_aside(const ModelWeights& weights, const StoredModel& files,
                              const Path& folder);
// The model or the adapter, whichever is trained, from its masters. An encoder has no use for its
// model's head, which is copied from the files that it `started` from.
void save_trained(ModelWeights& weights, const Path& path, DType dtype, const StoredModel& started);
void save_moments(Optimizer& optimizer, const Path& path);

}  // namespace longtune
