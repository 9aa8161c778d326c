#include "train/checkpoint.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "format/json.h"

namespace longtune {
namespace {

constexpr int64_t checkpoint_format = 1;
constexpr int64_t most = std::numeric_limits<int64_t>::max() / 2;

}  // namespace

RunState read_run_state(const Path& checkpoint) {
  const Path path = checkpoint / checkpoint_file;
  const Json json = read_json(path);
  const Fields fields{json, path.string()};
  if (fields.integer("format", 1, most) > checkpoint_format) {
    fields.reject("format", "this longtune is older than that. Upgrade it");
  }
  const Fields unlogged = fields.object("unlogged");
  RunState state{fields.integer("step", 0, most),
                 fields.integer("batch_size", 1, std::numeric_limits<int32_t>::max()),
                 json_text(fields.at("layout")),
                 {},
                 {unlogged.integer("steps", 0, most), unlogged.integer("tokens", 0, most),
                  unlogged.number("loss_sum"), unlogged.number("seconds")}};
  if (unlogged.has("metric_sums")) {
    const Fields sums = unlogged.object("metric_sums");
    for (const std::string& key : sums.keys()) state.unlogged.metric_sums[key] = sums.number(key);
  }
  const Fields identity = fields.object("identity");
  for (const std::string& key : identity.keys()) state.identity[key] = identity.text(key);
  return state;
}

void write_run_state(const Path& checkpoint, const RunState& state) {
  const Unlogged& unlogged = state.unlogged;
  write_json(checkpoint / checkpoint_file, {{"format", checkpoint_format},
                                            {"step", state.step},
                                            {"batch_size", state.batch_size},
                                            {"layout", Json::parse(state.layout)},
                                            {"identity", state.identity},
                                            {"unlogged",
                                             {{"steps", unlogged.steps},
                                              {"tokens", unlogged.tokens},
                                              {"loss_sum", unlogged.loss_sum},
                                              {"seconds", unlogged.seconds},
                                              {"metric_sums", unlogged.metric_sums}}}});
}

}  // namespace longtune
