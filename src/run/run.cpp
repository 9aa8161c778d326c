#include "longtune/run.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "run/backends.h"
#include "run/commands.h"

namespace longtune {

std::string run(std::string_view command, std::string_view options_json, Front& front) {
  constexpr std::array commands{sft, plan_sft, merge, doctor};  // in the order of Command
  Options options{find_command(command), parse_json(options_json, "The options")};
  settle_device(options);
  front.begin(json_text(options.json()));
  try {
    return json_text(commands.at(static_cast<size_t>(options.command()))(options, front));
  } catch (const std::filesystem::filesystem_error& error) {
    fail(Failure::machine, "Cannot use {}: {}.", error.path1().string(), error.code().message());
  }
}

}  // namespace longtune
