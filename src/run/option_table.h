#pragma once

#include <array>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace longtune {

enum class Command { sft, plan_sft, merge, doctor };
inline constexpr std::array<std::string_view, 4> command_names{"sft", "plan sft", "merge",
                                                               "doctor"};

enum class Type { flag, integer, number, size, text, choice, list, object };

struct Option {
  std::string_view name;
  Type type;
  std::string_view fallback;  // as it would be typed; empty for none
  std::string_view help;
  double least = 0;
  double most = std::numeric_limits<double>::max();
  std::vector<std::string_view> choices = {};
  std::vector<Command> commands = {Command::sft, Command::plan_sft};

  bool is_for(Command command) const;
};

struct OptionGroup {
  std::string_view title;
  std::vector<Option> options;
};

// The one list of options. The command line, config files, the Python keywords, --help and
// docs/options.md all follow it.
std::span<const OptionGroup> option_table();

// Takes `-` for `_`. Refuses a name that the command does not know, with the nearest that it does.
const Option& find_option(Command command, std::string_view name);

Command find_command(std::string_view name);

}  // namespace longtune
