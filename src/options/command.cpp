#include "options/command.h"

#include <vector>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr std::string_view plan_prefix = "plan ";

}  // namespace

std::string Call::name() const {
  return fmt::format("{}{}", plans ? plan_prefix : "", name_in(command_names, command));
}

Call find_call(std::string_view name) {
  const bool plans = name.starts_with(plan_prefix);
  const auto command = named<Command>(command_names, name.substr(plans ? plan_prefix.size() : 0));
  if (!command || (plans && (set_of(*command) & planned) == 0)) {
    refuse("There is no command \"{}\". The commands are: {}; and plan before any of {}.", name,
           fmt::join(command_names, ", "), names_of(planned));
  }
  return {.command = *command, .plans = plans};
}

std::string names_of(Commands commands) {
  std::vector<std::string_view> names;
  for (size_t index = 0; index < command_names.size(); ++index) {
    if ((commands & set_of(index)) != 0) names.push_back(command_names.at(index));
  }
  if ((commands & any_plan) != 0) names.emplace_back("plan");
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace longtune
