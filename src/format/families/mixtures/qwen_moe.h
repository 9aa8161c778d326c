#pragma once

#include "format/families/mixtures/mixture.h"

// What all of Qwen's mixtures of experts have in common, the hybrids included.
namespace longtune::families {

inline constexpr ExpertFiles qwen_expert_files{.gate = "mlp.experts.#.gate_proj.weight",
                                               .up = "mlp.experts.#.up_proj.weight",
                                               .down = "mlp.experts.#.down_proj.weight"};

// Without their sizes. `normalizes` is the router's.
ExpertsSpec qwen_experts(bool normalizes);
MlpSpec read_qwen_shared_expert(const Fields& config, int64_t usual_width);
// Gives experts to the layers that mlp_only_layers and decoder_sparse_step choose. `normalizes` is
// the default of norm_topk_prob.
void place_qwen_experts(ModelConfig& model, const Fields& config, const ExpertKeys& keys,
                        const std::optional<MlpSpec>& shared = {}, bool normalizes = false);

}  // namespace longtune::families
