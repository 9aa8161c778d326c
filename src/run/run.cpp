#include "longtune/run.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "run/backends.h"
#include "run/commands.h"
#include "run/ranks.h"

namespace longtune {
namespace {

Json run_here(const Options& options, Front& front) {
  if (options.command() == Command::sft) return run_on_this_rank(sft, options, front);
  if (front.rank().index > 0) return Json::object();  // The rest is work for one process.
  if (options.command() == Command::plan_sft) return plan_sft(options, front);
  return options.command() == Command::merge ? merge(options, front) : doctor(options, front);
}

}  // namespace

std::string run(std::string_view command, std::string_view options_json, Front& front) {
  Options options{find_command(command), parse_json(options_json, "The options")};
  settle_devices(options, front.rank());
  front.begin(json_text(options.json()));
  if (options.command() == Command::sft && options.integer("devices") > front.rank().count) {
    return front.launch(command, options_json, options.integer("devices"));
  }
  try {
    return json_text(run_here(options, front));
  } catch (const std::filesystem::filesystem_error& error) {
    throw as_error(error);
  }
}

}  // namespace longtune
