#pragma once

#include "format/stored_model.h"

// An adapter's file may hold values that take the place of the model's own: whole modules, tokens'
// rows, and the frozen ends that PEFT saves when the vocabulary was resized.
namespace longtune {

// The adapter's tensor for all of an end or a norm, trained or not. Null if the file has none.
const StoredTensor* whole_module_in(const StoredAdapter& adapter, std::string_view module);
// The adapter with only those of its whole ends that are not trained, if it has any.
std::optional<StoredAdapter> frozen_ends_of(const StoredAdapter& adapter);
// Whether the adapter's tensor is such a frozen end, or one of PEFT's second copies of something.
bool is_never_trained(const Lora& lora, std::string_view tensor);

// Null for a weight that is as the model's files have it. A row that an end has grown by starts as
// the mean of the others.
FloatReader replaced_weight(const StoredModel& model, const std::string& name, const Shape& shape);

}  // namespace longtune
