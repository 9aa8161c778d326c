#include "plan/layout_choice.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr std::array mesh_axes{"data", "context", "tensor"};

template <typename Enum, typename Names>
std::optional<Enum> read_name(const Fields& fields, const std::string& key, const Names& names) {
  if (!fields.has(key)) return {};
  const auto value = named<Enum>(names, fields.text(key));
  if (!value) fields.reject(key, fmt::format("must be one of {}", fmt::join(names, ", ")));
  return value;
}

std::optional<int64_t> read_tokens(const Fields& fields, const std::string& key) {
  if (!fields.has(key)) return {};
  return fields.integer(key, 1, std::numeric_limits<int32_t>::max());
}

void refuse_unknown_keys(const Fields& fields, const Json& known) {
  for (const std::string& key : fields.keys()) {
    if (known.contains(key)) continue;
    refuse("{} has no field {}. Its fields are {}.", fields.source(), shown(key),
           fmt::join(Fields{known, ""}.keys(), ", "));
  }
}

}  // namespace

LayoutChoice read_layout_choice(const Fields& layout) {
  const Json known = layout_json({});
  refuse_unknown_keys(layout, known);
  for (const char* axis : mesh_axes) {
    if (layout.has(axis) && layout.at(axis) != 1) layout.reject(axis, "there is one device");
  }
  LayoutChoice choice{read_tokens(layout, "tile_tokens"), read_tokens(layout, "row_tokens"),
                      read_name<Keep>(layout, "keep", keep_names)};
  if (layout.has("homes") && layout.at("homes").is_object()) {
    const Fields homes = layout.object("homes");
    refuse_unknown_keys(homes, known["homes"]);
    for (size_t field = 0; field < home_fields.size(); ++field) {
      choice.homes.at(field) = read_name<Home>(homes, home_fields.at(field).first, home_names);
    }
  } else {
    choice.homes.fill(read_name<Home>(layout, "homes", home_names));
  }
  return choice;
}

Json layout_json(const Layout& layout) {
  Json json;
  for (const char* axis : mesh_axes) json[axis] = 1;
  json["tile_tokens"] = layout.tile_tokens;
  json["row_tokens"] = layout.row_tokens;
  json["keep"] = name_in(keep_names, layout.keep);
  for (const auto& [name, field] : home_fields) {
    json["homes"][name] = name_in(home_names, layout.homes.*field);
  }
  return json;
}

}  // namespace longtune
