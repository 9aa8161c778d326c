#pragma once

#include "model/architecture.h"

namespace longtune {

// As a model file names it.
std::string head_weight(const Architecture& model);

// The files under the names of a ...ForCausalLM, whichever class of Transformers saved them. What
// lies outside the decoder and its head, such as a classifier, is named in `left_out`.
StoredTensors as_causal_model(const Architecture& model, const StoredTensors& on_disk,
                              std::vector<std::string>& left_out);
bool lacks_head(const Architecture& model, const StoredTensors& files);
// The tensors of the files that are saved again untrained, as entries for a new file: those that
// are carried, the model's constants, an adapter's frozen ends, and the head of an encoder, which
// is saved in `dtype`.
std::vector<StoredTensor> carried_tensors(const Architecture& model, const StoredTensors& files,
                                          DType dtype);

// Refuse files that lack a weight, have one of another shape, or hold any that the model has not.
void check_model(const Architecture& model, const StoredTensors& files);
void check_adapter(const Architecture& model, const StoredTensors& file);

}  // namespace longtune
