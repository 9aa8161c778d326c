#pragma once

#include "format/json.h"
#include "options/option_table.h"

namespace longtune {

// An option of another tool.
struct Spelling {
  enum class Kind {
    renamed,   // It is `ours` under another name.
    replaced,  // The planner decides this.
    harmless,  // It cannot change the result.
    telling,   // It only brings defaults, which dialects.cpp has.
    lacking,   // It would change the result: refused unless it is `ours`, or else off.
  };

  Kind kind;
  std::string_view name;
  std::string_view ours = {};
  // Where ours has other values: theirs, and ours.
  std::vector<std::pair<std::string_view, std::string_view>> values = {};
  std::string_view feature = {};  // which we lack
};

// The one list of them, for TRL, run_clm.py, llama-recipes, DeepSpeed-Chat, SPIN, LLM2Vec and
// Accelerate.
std::span<const Spelling> spelling_table();

// What a name means to a call.
struct Meaning {
  const Option* option = nullptr;      // null if it sets none
  const Spelling* spelling = nullptr;  // null if the name is our own

  std::string_view name() const { return spelling != nullptr ? spelling->name : option->name; }
  // The option's value. Refuses one that we lack.
  Json translate(const Json& value) const;
};

// Takes `-` for `_`.
std::optional<Meaning> find_meaning(Call call, std::string_view name);
// The same, but refuses a name that means nothing, and offers a like one that has an effect.
Meaning meaning_of(Call call, std::string_view name);

}  // namespace longtune
