#include "commands/spin_record.h"

#include <limits>

#include "core/error.h"

namespace longtune {

namespace {

constexpr int64_t spin_format = 1;

}  // namespace

SpinRecord read_spin_record(const Path& folder) {
  constexpr int64_t most = std::numeric_limits<int32_t>::max();
  const Path path = folder / spin_file;
  if (!exists(path))
    refuse("{} holds another kind of run. Name another --output_dir.", folder.string());
  const Json json = read_json(path);
  const Fields fields{json, path.string()};
  if (fields.integer("format", 1, most) > spin_format)
    fields.reject("format", "this longtune is older than that. Upgrade it");
  SpinRecord record{json,
                    {},
                    fields.text("template_date", ""),
                    fields.integer("token_rules", 1, most, 1),
                    fields.integer("kept_iterations", 0, most, 0)};
  if (!fields.has("model")) return record;
  const Fields model = fields.object("model");
  for (const std::string& part : model.keys()) record.model[part] = model.text(part);
  return record;
}

void write_spin_record(const Path& folder, const SpinRecord& record) {
  Json json{{"format", spin_format}};
  json.update(record.start);
  json.update({{"model", record.model},
               {"template_date", record.template_date},
               {"token_rules", record.token_rules},
               {"kept_iterations", record.kept_iterations}});
  write_json(folder / spin_file, json);
}

std::string first_change(const SpinRecord& earlier, const SpinRecord& now) {
  for (const auto& item : now.start.items()) {
    if (earlier.start.value(item.key(), Json{}) != item.value()) return item.key();
  }
  for (const auto& [part, value] : now.model) {
    if (earlier.model.contains(part) && earlier.model.at(part) != value) return part;
  }
  return {};
}

}  // namespace longtune
