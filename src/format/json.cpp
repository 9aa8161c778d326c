#include "format/json.h"

#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr int deepest_nesting = 64;  // Copying and printing JSON recurse.
constexpr size_t longest_shown = 120;
constexpr int64_t most_keys = 1 << 14;  // Finding one takes time in proportion.
constexpr int64_t most_values = 1 << 18;

std::string dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  std::array<int64_t, deepest_nesting + 2> keys{};  // of the open object at each depth
  int64_t values = 0;
  const auto keep_to_limits = [&](int depth, Json::parse_event_t event, Json& /*parsed*/) {
    if (depth > deepest_nesting) refuse("{} nests over {} deep.", source, deepest_nesting);
    if (event == Json::parse_event_t::object_start) keys.at(depth + 1) = 0;
    if (event == Json::parse_event_t::key && ++keys.at(depth) > most_keys)
      refuse("{} has an object of over {} keys.", source, grouped(most_keys));
    if (++values > most_values) refuse("{} has over {} values.", source, grouped(most_values));
    return true;
  };
  try {
    return Json::parse(text, keep_to_limits);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    refuse("{} is not valid JSON: {}.", source, cause.substr(cause.find("] ") + 2, 200));
  }
}

Json read_json(const Path& path) { return parse_json(read_text(path), path.string()); }

void write_json(const Path& path, const Json& json) { write_text(path, dump(json, 2) + "\n"); }

std::string json_text(const Json& json) { return dump(json, -1); }

std::string shown(const Json& json) {
  const std::string text = json_text(json);
  return text.size() <= longest_shown ? text : text.substr(0, longest_shown) + "...";
}

Fields::Fields(const Json& object, std::string source)
    : object_(&object), source_(std::move(source)) {
  if (!object.is_object()) refuse("{} must be a JSON object, and is {}.", source_, shown(object));
}

std::vector<std::string> Fields::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

bool Fields::contains(const std::string& key) const { return object_->contains(key); }

bool Fields::has(const std::string& key) const {
  return contains(key) && !object_->at(key).is_null();
}

bool Fields::is_set(const std::string& key) const {
  return has(key) && !at(key).empty() && at(key) != false && at(key) != 0;
}

const Json& Fields::at(const std::string& key) const {
  if (!has(key)) refuse("{} has no {}.", source_, key);
  return object_->at(key);
}

int64_t Fields::integer(const std::string& key, int64_t least, int64_t most,
                        std::optional<int64_t> otherwise) const {
  if (otherwise && !has(key)) return *otherwise;
  const Json& value = at(key);
  const bool overflows = value.is_number_unsigned() && value.get<int64_t>() < 0;
  if (!value.is_number_integer() || overflows || value.get<int64_t>() < least ||
      value.get<int64_t>() > most) {
    reject(key, fmt::format("must be a whole number from {} to {}", grouped(least), grouped(most)));
  }
  return value.get<int64_t>();
}

double Fields::number(const std::string& key, std::optional<double> otherwise) const {
  if (otherwise && !has(key)) return *otherwise;
  if (!at(key).is_number()) reject(key, "must be a number");
  return at(key).get<double>();
}

double Fields::positive(const std::string& key, std::optional<double> otherwise) const {
  const double value = number(key, otherwise);
  if (value <= 0) reject(key, "must be above 0");
  return value;
}

bool Fields::flag(const std::string& key, bool otherwise) const {
  if (!has(key)) return otherwise;
  if (!at(key).is_boolean()) reject(key, "must be true or false");
  return at(key).get<bool>();
}

std::string Fields::text(const std::string& key,
                         const std::optional<std::string>& otherwise) const {
  if (otherwise && !has(key)) return *otherwise;
  if (!at(key).is_string()) reject(key, "must be a string");
  return at(key).get<std::string>();
}

std::vector<std::string> Fields::texts(const std::string& key) const {
  const Json& list = at(key);
  const auto is_string = [](const Json& item) { return item.is_string(); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_string)) {
    reject(key, "must be a list of strings");
  }
  return list.get<std::vector<std::string>>();
}

Fields Fields::object(const std::string& key) const {
  return {at(key), fmt::format("{}, {}", source_, key)};
}

void Fields::reject(const std::string& key, std::string_view reason) const {
  refuse("{}: {} is {}, but {}.", source_, key, shown(object_->value(key, Json{})), reason);
}

Json or_null(std::optional<int64_t> value) { return value ? Json(*value) : Json{}; }

}  // namespace longtune
