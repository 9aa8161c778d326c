#include "plan/layout_choice.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

template <typename Enum, typename Names>
std::optional<Enum> read_name(const Fields& fields, const std::string& key, const Names& names) {
  if (!fields.has(key)) return {};
  const auto value = named<Enum>(names, fields.text(key));
  if (!value) fields.reject(key, fmt::format("must be one of {}", fmt::join(names, ", ")));
  return value;
}

std::optional<int64_t> read_count(const Fields& fields, const std::string& key) {
  if (!fields.has(key)) return {};
  return fields.integer(key, 1, most_tokens);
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
  Json known = layout_json({.keep = Keep::nothing});
  known["cached_sequences"] = 0;
  refuse_unknown_keys(layout, known);
  LayoutChoice choice{.tile_tokens = read_count(layout, "tile_tokens"),
                      .sequence_tokens = read_count(layout, "row_tokens"),
                      .query_tiles = read_count(layout, "query_tiles"),
                      .keep = read_name<Keep>(layout, "keep", keep_names)};
  for (const auto& [name, axis] : mesh_axes)
    choice.mesh.*axis = read_count(layout, name).value_or(0);
  if (layout.has("homes") && layout.at("homes").is_object()) {
    const Fields homes = layout.object("homes");
    refuse_unknown_keys(homes, known["homes"]);
    for (size_t field = 0; field < home_fields.size(); ++field) {
      choice.homes.at(field) = read_name<Home>(homes, home_fields.at(field).first, home_names);
    }
  } else {
    choice.homes.fill(read_name<Home>(layout, "homes", home_names));
  }
  const auto is_fixed = [](std::optional<Home> home) { return home.has_value(); };
  const auto layer_count = [&](const std::string& key) -> std::optional<int64_t> {
    if (!layout.has(key) && std::ranges::none_of(choice.homes, is_fixed)) return {};
    return layout.integer(key, 0, std::numeric_limits<int32_t>::max(), 0);
  };
  choice.resident_layers = layer_count("resident_layers");
  choice.replicated_layers = layer_count("replicated_layers");
  choice.cached_sequences = read_count(layout, "cached_sequences");
  return choice;
}

Json layout_json(const Layout& layout) {
  Json json;
  for (const auto& [name, axis] : mesh_axes) json[name] = layout.mesh.*axis;
  if (layout.learns()) json.erase("pipeline");
  json["tile_tokens"] = layout.tile_tokens;
  json["row_tokens"] = layout.sequence_tokens;
  json["query_tiles"] = layout.group_tiles();
  json["keep"] = name_in(keep_names, layout.keep);
  for (const auto& [name, field] : home_fields) {
    json["homes"][name] = name_in(home_names, layout.homes.*field);
  }
  json["resident_layers"] = layout.resident_layers;
  json["replicated_layers"] = layout.replicated_layers;
  if (layout.learns() && layout.cached_windows != most_tokens)
    json["cached_sequences"] = layout.cached_windows;
  return json;
}

}  // namespace longtune
