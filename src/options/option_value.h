#pragma once

#include <optional>

#include "format/json.h"
#include "options/option_table.h"

namespace longtune {

// Converts a value to the option's type. Refuses a value that the option does not accept.
Json read_value(const Option& option, const Json& value);

std::string as_typed(const Json& value);

// For true, false, yes, no, 1 and 0, in any case.
std::optional<bool> as_flag(std::string_view word);

}  // namespace longtune
