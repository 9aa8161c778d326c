#pragma once

#include "format/model_config.h"

// The rotary embedding of Qwen's hybrids. It turns only the first columns of each head. It also has
// three axes of positions (mrope), which differ for images, and are all the same for text.
namespace longtune::families {

Rotary read_qwen_hybrid_rotary(ModelConfig& model, const Fields& config, int64_t head_dim);
// As Family::with_scaling. The share that turns and the axes stay, unless `asked` gives them.
Json with_qwen_hybrid_scaling(const Fields& config, const Fields& asked);

}  // namespace longtune::families
