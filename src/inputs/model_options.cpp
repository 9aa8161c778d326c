#include "inputs/model_options.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace longtune {
namespace {

std::set<std::string, std::less<>> chosen_targets(const LoraSettings& settings,
                                                  const LoraSites& sites) {
  const std::vector<std::string> projections = sites.projections();
  std::vector<std::string> names = settings.targets.value;
  const auto is_missing = [&](const std::string& name) {
    return std::ranges::count(projections, name) == 0;
  };
  // The default is queries and values, from whichever matrices make them in this model.
  if (!settings.targets.given && std::ranges::count(names, "q_proj") > 0) {
    names.emplace_back("qkv_proj");
    std::erase_if(names, is_missing);
  }
  constexpr const char* fused_hint =
      " This model's qkv_proj holds q_proj, k_proj and v_proj, and its gate_up_proj holds "
      "gate_proj and up_proj.";
  std::set<std::string, std::less<>> targets;
  for (const std::string& name : names) {
    if (name == "all-linear") {
      targets.insert(projections.begin(), projections.end());
    } else if (!is_missing(name)) {
      targets.insert(name);
    } else {
      refuse("--lora_target_modules names {}, but LoRA is supported on {}, or all-linear.{}",
             shown(name), fmt::join(projections, ", "), is_missing("qkv_proj") ? "" : fused_hint);
    }
  }
  return targets;
}

// The models whose texts llm2vec writes as a user's turn.
constexpr std::array<std::pair<std::string_view, std::string_view>, 5> user_turns{{
    {"Meta-Llama-3-8B-Instruct", "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"},
    {"Mistral-7B-Instruct-v0.2", "[INST] {} [/INST]"},
    {"Llama-2-7b-chat-hf", "[INST] {} [/INST]"},
    {"Qwen2-1.5B-Instruct", "<|im_start|>user\n{}<|im_end|>"},
    {"Qwen2-7B-Instruct", "<|im_start|>user\n{}<|im_end|>"},
}};

std::string_view usual_template(std::span<const std::string> names) {
  for (const auto& [model, user_turn] : user_turns) {
    for (const std::string& name : names) {
      if (Path{name}.filename() == model) return user_turn;
    }
  }
  return "{}";
}

}  // namespace

Lora chosen_lora(const LoraSettings& settings, const LoraSites& sites) {
  return {.rank = settings.rank.value,
          .alpha = settings.alpha.value,
          .dropout = settings.dropout.value,
          .rank_stabilized = settings.rank_stabilized.value,
          .targets = chosen_targets(settings, sites),
          .on_bare_model = settings.on_bare_model};
}

void reconcile(Lora& stored, const LoraSettings& settings, const LoraSites& sites) {
  const Lora asked = chosen_lora(settings, sites);
  const auto agree = [](const char* option, bool given, const Json& own, const Json& chosen) {
    if (!given || own == chosen) return;
    refuse("--{} is {}, but --adapter has {}. Leave the option out.", option, shown(chosen),
           shown(own));
  };
  agree("lora_r", settings.rank.given, stored.rank, asked.rank);
  agree("use_rslora", settings.rank_stabilized.given, stored.rank_stabilized,
        asked.rank_stabilized);
  agree("lora_alpha", settings.alpha.given, stored.alpha, asked.alpha);
  agree("lora_target_modules", settings.targets.given, stored.targets, asked.targets);
  if (settings.dropout.given) stored.dropout = asked.dropout;
}

Encoding chosen_encoding(const EncoderSettings& settings, Encoding recorded,
                         std::span<const std::string> names) {
  Encoding chosen = std::move(recorded);
  chosen.bidirectional = settings.bidirectional.value_or(chosen.bidirectional);
  chosen.pooling = settings.pooling.value_or(chosen.pooling);
  chosen.text_template = settings.text_template.value_or(chosen.text_template);
  if (chosen.text_template.empty()) chosen.text_template = usual_template(names);
  const size_t place = chosen.text_template.find("{}");
  if (place == std::string::npos || place != chosen.text_template.rfind("{}")) {
    refuse("--text_template is {}, but must hold {{}} once, where the text goes.",
           shown(chosen.text_template));
  }
  return chosen;
}

}  // namespace longtune
