#pragma once

#include <optional>

#include "format/json.h"
#include "run/option_table.h"

namespace longtune {

// An option of another tool.
struct Spelling {
  enum class Kind {
    renamed,   // It is `ours` under another name.
    replaced,  // The planner decides this.
    harmless,  // It cannot change the result.
    lacking,   // It would, so it is refused unless it asks for nothing, or for `ours`.
  };

  Kind kind;
  std::string_view name;
  std::string_view ours = {};
  // Where ours has other values: theirs, and ours.
  std::vector<std::pair<std::string_view, std::string_view>> values = {};
};

// What a name means to a call.
struct Meaning {
  const Option* option = nullptr;      // null if it sets none
  const Spelling* spelling = nullptr;  // null if the name is our own

  // The option's value. Refuses one that we lack.
  Json translate(const Json& value) const;
};

// Takes `-` for `_`. Refuses a name that means nothing.
Meaning meaning_of(Call call, std::string_view name);

}  // namespace longtune
