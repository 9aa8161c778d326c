#include "self_play/spin_record.h"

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
  // Every release has recorded all of `start`, so a part that is missing there is a change.
  const auto start_of = [&](const SpinRecord& record) {
    Provenance parts;
    for (const auto& part : now.start.items())
      parts[part.key()] = json_text(record.start.value(part.key(), Json{}));
    return parts;
  };
  std::vector<std::string> changed = changed_parts(start_of(earlier), start_of(now));
  if (changed.empty()) changed = changed_parts(earlier.model, now.model);
  return changed.empty() ? "" : changed.front();
}

}  // namespace longtune
