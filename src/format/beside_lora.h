#pragma once

#include <set>
#include <string>
#include <vector>

#include "format/json.h"
#include "format/naming.h"

namespace longtune {

// The two ends of a model. Each is a matrix with a row for every token.
inline constexpr std::string_view embedding_name = "model.embed_tokens";
inline constexpr std::string_view head_name = "lm_head";

// Within an end, PEFT's name for its trained rows. They replace the matrix's own, and are not added
// to them.
inline constexpr std::string_view trained_rows_name = "token_adapter.trainable_tokens_delta";

// What an adapter trains of the model itself: whole modules, and some tokens' rows of the ends.
struct BesideLora {
  std::vector<std::string> modules_to_save;  // as PEFT's config has them
  bool ensures_tying = false;
  std::set<std::string, std::less<>> whole;  // what those come to, under the model's names
  std::vector<int32_t> embedding_tokens;     // in the order of their trained rows
  std::vector<int32_t> head_tokens;
  // Whether the head is the embedding, with all that is trained of it. It then has nothing of its
  // own above.
  bool tied = false;

  bool empty() const { return whole.empty() && !has_tokens(); }
  bool has_tokens() const { return !embedding_tokens.empty() || !head_tokens.empty(); }
  bool changes_an_end() const;
  // PEFT reads a tied matrix that is trained whole under the names of both ends.
  bool saves_a_tied_copy() const { return tied && whole.contains(embedding_name); }
  // The module whose tensors hold this one's values.
  std::string_view holder_of(std::string_view module) const {
    return tied && module == head_name ? embedding_name : module;
  }
  // Empty for a module that is no end.
  std::vector<int32_t> tokens_of(std::string_view module) const;
  // Whether it trains all that `other` does.
  bool covers(const BesideLora& other) const;
  // For people. It differs between any two that train different things.
  std::string text() const;
};

// The fields that describe it, in an adapter's config or among the options.
struct BesideLoraKeys {
  std::string modules = "modules_to_save";
  std::string tokens = "trainable_token_indices";
  std::string tying = "ensure_weight_tying";
};

// The model as PEFT sees it.
struct BesideLoraSites {
  std::vector<std::string> modules;  // that can be trained whole
  bool tied = false;
  bool on_bare_model = false;  // as in `Lora`
  Naming naming = {};

  // Those whose names end with these parts.
  std::vector<std::string> matching(std::string_view ending) const;
};

// By PEFT's rules, and it refuses what PEFT fails on. The rows of `new_tokens` are trained too, in
// both ends.
BesideLora read_beside_lora(const Fields& config, const BesideLoraKeys& keys,
                            const BesideLoraSites& sites,
                            const std::vector<int32_t>& new_tokens = {});
// Those of PEFT's fields that ask for something.
Json beside_lora_json(const BesideLora& beside);

}  // namespace longtune
