#pragma once

#include "core/file.h"
#include "format/json.h"

namespace longtune {

inline constexpr std::string_view generation_config_file = "generation_config.json";

// For the tokenizers that Transformers writes.
inline bool is_tokenizer_file(const Path& path) {
  const std::string name = path.filename().string();
  for (const std::string_view start : {"tokenizer.", "tokenizer_config.", "tokenization_", "vocab.",
                                       "special_tokens_map.", "added_tokens.", "chat_template."}) {
    if (name.starts_with(start)) return true;
  }
  // Mistral's own format, which is read only in the place of those.
  if (name == "tekken.json") return !exists(path.parent_path() / "tokenizer_config.json");
  return name == "merges.txt" || name == "additional_chat_templates" || name.ends_with(".tiktoken");
}

// Of the names and contents of those files in a folder.
uint64_t fingerprint_of_tokenizer(const Path& folder);

// In a config and in a generation config, one id or a list of them.
inline constexpr const char* stop_tokens_key = "eos_token_id";
std::vector<int32_t> stop_tokens_in(const Fields& config);

}  // namespace longtune
