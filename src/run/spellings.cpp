#include "run/spellings.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/error.h"
#include "run/option_value.h"

namespace longtune {
namespace {

// The fewest letters to add, drop or change.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t at = 1; at <= b.size(); ++at) {
      const size_t changed = diagonal + (letter == b[at - 1] ? 0 : 1);
      diagonal = std::exchange(row[at], std::min({changed, row[at] + 1, row[at - 1] + 1}));
    }
  }
  return row.back();
}

bool applies_to(Call call, const Spelling& spelling) {
  return call.is_among(planned | set_of(Command::merge)) &&
         (spelling.kind != Spelling::Kind::renamed || own_option(call, spelling.ours) != nullptr);
}

[[noreturn]] void refuse_name(Call call, std::string_view name) {
  std::string suggestion;
  size_t nearest = name.size() / 3 + 1;
  const auto consider = [&](std::string_view known) {
    const size_t distance = edit_distance(name, known);
    if (distance < nearest) suggestion = fmt::format(" Did you mean --{}?", known);
    nearest = std::min(nearest, distance);
  };
  for (const Option* option : options_of(call)) consider(option->name);
  for (const Spelling& spelling : spelling_table()) {
    if (applies_to(call, spelling)) consider(spelling.name);
  }
  refuse("longtune {} has no option --{}.{} See --help.", call.name(), name, suggestion);
}

}  // namespace

Json Meaning::translate(const Json& value) const {
  if (spelling == nullptr) return value;
  std::string text = as_typed(value);
  if (const auto flag = as_flag(text)) text = *flag ? "true" : "false";
  const bool is_nothing =
      text == "false" || text == "0.0" || text == "none" || text == "{}" || value.empty();
  const bool asks_for_nothing = spelling->ours.empty() ? is_nothing : text == spelling->ours;
  if (spelling->kind == Spelling::Kind::lacking && !asks_for_nothing) {
    refuse("--{} is set, but longtune does not support {}. Leave it out.", spelling->name,
           spelling->feature);
  }
  std::vector<std::string_view> known;
  for (const auto& [theirs, ours] : spelling->values) {
    if (theirs == text) return ours;
    known.push_back(theirs);
  }
  if (known.empty()) return value;
  refuse("--{} is {}, but longtune supports only {}.", spelling->name, shown(value),
         fmt::join(known, ", "));
}

Meaning meaning_of(Call call, std::string_view name) {
  std::string spelled{name};
  std::ranges::replace(spelled, '-', '_');
  if (const Option* option = own_option(call, spelled)) return {option};
  for (const Spelling& spelling : spelling_table()) {
    if (spelling.name != spelled || !applies_to(call, spelling)) continue;
    return {spelling.kind == Spelling::Kind::renamed ? own_option(call, spelling.ours) : nullptr,
            &spelling};
  }
  refuse_name(call, name);
}

}  // namespace longtune
