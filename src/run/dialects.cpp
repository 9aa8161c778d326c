#include "run/dialects.h"

#include <algorithm>

namespace longtune {

std::vector<Dialect> dialects_of(const Options& options) {
  const auto spelled = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(names, [&](std::string_view name) { return options.spelled(name); });
  };
  std::vector<Dialect> dialects;
  if (options.command() == Command::embed) {
    Dialect llm2vec{"LLM2Vec", {}};
    if (spelled({"max_seq_length", "torch_dtype", "do_train"}))
      llm2vec.defaults.emplace_back("learning_rate", "5e-5");
    if (spelled({"mlm_probability", "mask_token_type", "data_collator_type"}))
      llm2vec.defaults.emplace_back("objective", "mntp");
    if (spelled({"lora_r"}) && !spelled({"use_peft", "adapter"})) {
      llm2vec.defaults.insert(llm2vec.defaults.end(),
                              {{"use_peft", "true"},
                               {"lora_target_modules", "all-linear"},
                               {"lora_alpha", std::to_string(2 * options.integer("lora_r"))}});
    }
    dialects.push_back(llm2vec);
  }
  return dialects;
}

}  // namespace longtune
