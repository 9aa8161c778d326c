#include "longtune/run.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "run/backends.h"
#include "run/commands.h"
#include "run/ranks.h"

namespace longtune {
namespace {

Json run_here(const Options& options, Front& front) {
  const Command command = options.command();
  if (const std::string ignored = options.ignored(); !ignored.empty()) front.say(ignored);
  if (options.call().runs_on_ranks()) {
    RankCommand* work = command == Command::spin ? spin : train;
    if (options.call().is_among(answering)) work = command == Command::chat ? chat : generate;
    return run_on_this_rank(*work, options, front);
  }
  if (front.rank().index > 0) return Json::object();  // The rest is work for one process.
  if (options.call().plans) return plan_alone(options, front);
  return command == Command::merge ? merge(options, front) : doctor(options, front);
}

}  // namespace

std::string run(std::string_view command, std::string_view options_json, Front& front) {
  Options options{find_call(command), parse_json(options_json, "The options")};
  settle_devices(options, front.rank());
  front.begin(json_text(options.json()));
  if (options.call().runs_on_ranks() && options.integer("devices") > front.rank().count) {
    return front.launch(command, options_json, options.integer("devices"));
  }
  try {
    return json_text(run_here(options, front));
  } catch (const std::filesystem::filesystem_error& error) {
    throw as_error(error);
  }
}

}  // namespace longtune
