#pragma once

#include "format/adapter.h"
#include "format/model_config.h"

namespace longtune {

// Whether it has experts or linear attention, which the usual names of LoRA's targets pass by.
bool deserves_lora_summary(const ModelConfig& model);
// For such a model: one line on the parts that LoRA adapts and those that it leaves out.
// For a job that `learns`, it names the option that would reach the experts.
std::string lora_summary(const Lora& lora, const LoraSites& sites, const ModelConfig& model,
                         bool learns);

// The option and its value that put LoRA on the routed experts.
inline constexpr std::string_view option_for_experts =
    "--lora_target_parameters gate_up_proj down_proj";

}  // namespace longtune
