#pragma once

#include <array>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace longtune {

enum class Command { sft, plan_sft, merge };
inline constexpr std::array<std::string_view, 3> command_names{"sft", "plan sft", "merge"};

enum class Type { flag, integer, number, size, text, choice, list, object };

// The commands that take an option. `plan` takes all that training does.
enum class Takers { training, all, plan };

struct Option {
  std::string_view name;
  Type type;
  std::string_view fallback;  // as it would be typed; empty for none
  std::string_view help;
  double least = 0;
  double most = std::numeric_limits<double>::max();
  std::vector<std::string_view> choices = {};
  Takers takers = Takers::training;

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
