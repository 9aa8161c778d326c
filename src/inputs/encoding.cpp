#include "inputs/encoding.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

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

bool masks(const Options& options) { return options.text("objective") == "mntp"; }

bool pools(const Options& options) { return options.call().is_among(embedding) && !masks(options); }

Encoding chosen_encoding(const Options& options, Encoding recorded,
                         std::span<const std::string> names) {
  Encoding chosen = std::move(recorded);
  if (options.has("bidirectional")) chosen.bidirectional = options.flag("bidirectional");
  chosen.pooling =
      named<Pooling>(pooling_names, options.text("pooling_mode")).value_or(chosen.pooling);
  if (options.has("text_template")) chosen.text_template = options.text("text_template");
  if (chosen.text_template.empty()) chosen.text_template = usual_template(names);
  const size_t place = chosen.text_template.find("{}");
  if (place == std::string::npos || place != chosen.text_template.rfind("{}")) {
    refuse("--text_template is {}, but must hold {{}} once, where the text goes.",
           shown(chosen.text_template));
  }
  return chosen;
}

}  // namespace longtune
