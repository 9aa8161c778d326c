#include "longtune/run.h"

#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/error.h"
#include "session/checkup.h"
#include "session/ranks.h"

namespace longtune {
namespace {

// python/longtune/commands.py puts it among the options of the command line.
constexpr const char* program_key = "from the command line";

RankCommand& work_of(Command command) {
  switch (command) {
    case Command::spin:
      return spin;
    case Command::chat:
      return chat;
    case Command::generate:
      return generate;
    case Command::encode:
      return encode;
    default:
      return train;
  }
}

Json run_here(const Options& options, const Checkup& checkup, Front& front) {
  const Command command = options.command();
  for (const std::string& note : options.notes()) front.say(note);
  checkup.set_variables();
  for (const Problem& problem : checkup.problems) {
    if (front.rank().local_index == 0) front.warn(problem.text());
  }
  if (options.flag("preview"))
    return front.rank().index == 0 ? preview(options, front) : Json::object();
  if (options.call().runs_on_ranks()) return run_on_this_rank(work_of(command), options, front);
  if (front.rank().index > 0) return Json::object();  // The rest is work for one process.
  if (options.call().plans) return plan_alone(options, front);
  return merge(options, front);
}

}  // namespace

std::string run(std::string_view command, std::string_view options_json, Front& front) try {
  Json given = parse_json(options_json, "The options");
  const bool is_a_program = given.is_object() && given.erase(program_key) > 0;
  Options options{find_call(command), given};
  // A run's metrics and a preview's tokens take much memory, and only Python's functions use them.
  options.settle("returns_details", !is_a_program);
  if (options.command() == Command::explain) {  // It is about another machine, and opens no device.
    front.begin(json_text(options.json()));
    return json_text(explain(options, front));
  }
  if (options.flag("preview")) {  // It needs no device, whatever the run would.
    options =
        options.with({{"device", "cpu"}, {"devices", front.rank().count}, {"hardware", nullptr}});
  }
  const Checkup checkup = settle_devices(options, front);
  front.begin(json_text(options.json()));
  if (options.call().runs_on_ranks() && options.integer("devices") > front.rank().count) {
    return front.launch(command, options_json, options.integer("devices"));
  }
  if (options.command() == Command::doctor) return json_text(doctor(options, checkup, front));
  return json_text(run_here(options, checkup, front));
} catch (const std::filesystem::filesystem_error& error) {
  throw as_error(error);
}

}  // namespace longtune
