#pragma once

#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "options/command.h"

namespace longtune {

inline constexpr int64_t most_samples = 1 << 20;  // in a step

enum class Type { flag, integer, number, numbers, size, text, choice, list, object };

// A name may have several rows, for different commands.
struct Option {
  std::string_view name;
  Type type;
  std::string_view fallback;  // as it would be typed; empty for none
  std::string_view help;
  double least = 0;
  double most = std::numeric_limits<double>::max();
  std::vector<std::string_view> choices = {};
  Commands commands = 0;  // those of its group, if none

  Option of(Commands some) const;
};

struct OptionGroup {
  OptionGroup(std::string_view heading, Commands usual, std::vector<Option> rows);

  std::string_view title;
  Commands commands;
  std::vector<Option> options;
};

// The one list of options. The command line, config files, the Python keywords, --help and
// docs/options.md all follow it.
std::span<const OptionGroup> option_table();

// Those of the table that a call takes.
std::vector<const Option*> options_of(Call call);

// Null if the call has no option of this name.
const Option* own_option(Call call, std::string_view name);

}  // namespace longtune
