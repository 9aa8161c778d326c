#include "run/dialects.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace longtune {
namespace {

using Defaults = decltype(Dialect::defaults);

bool speaks(const Options& options, std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(names, [&](std::string_view name) { return options.spelled(name); });
}

Defaults of_llm2vec(const Options& options) {
  Defaults defaults;
  if (options.command() != Command::embed) return defaults;
  if (speaks(options, {"max_seq_length", "torch_dtype", "do_train"}))
    defaults.emplace_back("learning_rate", "5e-5");
  if (speaks(options, {"mlm_probability", "mask_token_type", "data_collator_type"}))
    defaults.emplace_back("objective", "mntp");
  if (speaks(options, {"lora_r"}) && !speaks(options, {"use_peft", "adapter"})) {
    defaults.insert(defaults.end(),
                    {{"use_peft", "true"},
                     {"lora_target_modules", "all-linear"},
                     {"lora_alpha", std::to_string(2 * options.integer("lora_r"))}});
  }
  return defaults;
}

Defaults of_llama_recipes(const Options& options) {
  if (!speaks(options,
              {"context_length", "batch_size_training", "num_epochs", "enable_fsdp", "peft_method",
               "batching_strategy", "custom_dataset.file", "gradient_clipping", "gamma"})) {
    return {};
  }
  const Json clips = options.as_spelled("gradient_clipping");
  Defaults defaults{
      {"learning_rate", "1e-4"},
      {"lr_scheduler_type", "by_epoch"},
      {"per_device_train_batch_size", "4"},
      {"max_grad_norm",
       clips == true || (clips.is_string() && as_flag(clips.get<std::string>()) == true) ? "1"
                                                                                         : "0"}};
  if (options.flag("use_peft") && !options.has("adapter")) defaults.emplace_back("lora_r", "8");
  if (speaks(options, {"context_length"}) ||
      (speaks(options, {"batching_strategy"}) && options.flag("packing"))) {
    defaults.insert(defaults.end(),
                    {{"packing", "true"}, {"packing_strategy", "wrapped"}, {"max_length", "4096"}});
  }
  return defaults;
}

Defaults of_run_clm(const Options& options) {
  if (!speaks(options, {"block_size"})) return {};
  return {{"learning_rate", "5e-5"},
          {"packing", "true"},
          {"packing_strategy", "wrapped"},
          {"append_eos", "false"}};
}

Defaults of_deepspeed_chat(const Options& options) {
  if (!speaks(options, {"sft_only_data_path", "data_split", "max_seq_len", "zero_stage"}))
    return {};
  return {{"adam_beta2", "0.95"}};
}

// The rest of that section is about memory.
Defaults of_accelerate(const Options& options) {
  const Json deepspeed = options.as_spelled("deepspeed_config");
  Defaults defaults;
  for (const auto& [theirs, ours] :
       {std::pair{"gradient_accumulation_steps", "gradient_accumulation_steps"},
        {"gradient_clipping", "max_grad_norm"}}) {
    if (deepspeed.contains(theirs) && deepspeed[theirs].is_number())
      defaults.emplace_back(ours, json_text(deepspeed[theirs]));
  }
  return defaults;
}

}  // namespace

std::vector<Dialect> dialects_of(const Options& options) {
  if (!options.call().is_among(training)) return {};
  return {{"the Accelerate file", of_accelerate(options)},
          {"LLM2Vec", of_llm2vec(options)},
          {"llama-recipes", of_llama_recipes(options)},
          {"run_clm.py", of_run_clm(options)},
          {"DeepSpeed-Chat", of_deepspeed_chat(options)}};
}

}  // namespace longtune
