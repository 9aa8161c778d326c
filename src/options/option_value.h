#pragma once

#include <optional>

#include "core/error.h"
#include "format/json.h"
#include "options/option_table.h"

namespace longtune {

// Converts a value to the option's type. Refuses a value that the option does not accept.
Json read_value(const Option& option, const Json& value);

std::string lower_case(std::string_view text);

std::string as_typed(const Json& value);

// Null, or the word None.
bool is_unset(const Json& value);

// For true, false, yes, no, 1 and 0, in any case.
std::optional<bool> as_flag(std::string_view word);

// Runs the action. If it refuses the user's input, the message is collected and not thrown.
template <typename Action>
void note_refusal(std::vector<std::string>& refusals, Action action) try {
  action();
} catch (const Error& error) {
  if (error.failure() != Failure::input) throw;
  refusals.emplace_back(error.what());
}

}  // namespace longtune
