#pragma once

#include "format/json.h"
#include "format/safetensors.h"

namespace longtune {

// The first generation of Qwen computes what Qwen2 does. It spells its config and its weights'
// names otherwise, and stores queries, keys and values as one tensor.

inline constexpr std::string_view first_qwen_type = "qwen";

Json as_qwen2_config(const Fields& config);

// Views of its tensors under Qwen2's names. Those of another family pass unchanged.
std::vector<StoredTensor> as_qwen2_tensors(const StoredTensor& tensor);
// The way back, for the header of a new file.
std::vector<StoredTensor> as_first_qwen_tensors(const std::vector<StoredTensor>& tensors);

}  // namespace longtune
