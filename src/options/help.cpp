#include "options/help.h"

#include <fmt/format.h>
#include <utility>

#include "core/text.h"
#include "options/spellings.h"

namespace longtune {
namespace {

constexpr std::string_view how_to_spell =
    R"(Write an option with `-` or `_`, as `--a=b` or `--a b`. A flag may stand bare, or take `true` or
`false`. Lists take spaces or commas. `--config FILE`, which may repeat, or a lone file argument
reads options from YAML or JSON; later files win, and the command line wins over all.)";

std::string values_of(const Option& option, std::string_view separator) {
  constexpr std::array<std::string_view, 9> types{"",     "N", "X",        "X ...", "SIZE",
                                                  "TEXT", "",  "NAME ...", "JSON"};
  const std::string_view type = name_in(types, option.type);
  return fmt::format("{}{}{}", type, type.empty() || option.choices.empty() ? "" : " of ",
                     fmt::join(option.choices, separator));
}

std::string spellings_section() {
  const auto fate = [](const Spelling& row) -> std::string {
    if (row.kind == Spelling::Kind::renamed) return fmt::format("`--{}`", row.ours);
    if (row.kind == Spelling::Kind::lacking)
      return fmt::format("refused unless {}: {}", row.ours.empty() ? "off" : row.ours, row.feature);
    if (row.kind == Spelling::Kind::telling) return "sets a default";
    return row.kind == Spelling::Kind::replaced ? "the planner takes their place" : "no effect";
  };
  std::string text =
      "\n## Other tools' names\n\n[moving.md](moving.md) has the defaults that they bring.\n\n| "
      "names | here |\n|---|---|\n";
  const std::span<const Spelling> rows = spelling_table();
  std::vector<std::string_view> names;
  for (size_t index = 0; index < rows.size(); ++index) {
    names.push_back(rows[index].name);
    if (index + 1 < rows.size() && fate(rows[index + 1]) == fate(rows[index])) continue;
    text += fmt::format("| `{}` | {} |\n", fmt::join(std::exchange(names, {}), "`, `"),
                        fate(rows[index]));
  }
  return text;
}

}  // namespace

std::string help(Call call) {
  std::string text = call.command == Command::explain
                         ? "Usage: longtune explain LOG [--OPTION VALUE]..."
                         : fmt::format("Usage: longtune {} [CONFIG_FILE] [--OPTION VALUE]...\n\n{}",
                                       call.name(), how_to_spell);
  for (const OptionGroup& group : option_table()) {
    std::string lines;
    for (const Option& option : group.options) {
      if (!call.is_among(option.commands)) continue;
      lines +=
          fmt::format("\n  --{} {}\n      {}", option.name, values_of(option, "|"), option.help);
      if (!option.fallback.empty()) lines += fmt::format(" Default: {}.", option.fallback);
    }
    if (!lines.empty()) text += fmt::format("\n\n{}{}", group.title, lines);
  }
  return text;
}

std::string options_page() {
  std::string page = fmt::format(
      "# Options\n\n<!-- Written by scripts/write-options from src/options/option_table.cpp. "
      "-->\n\n"
      "{}\n\nThe Python functions take the same names as keywords, and `plan` those of its "
      "command.\n",
      how_to_spell);
  for (const OptionGroup& group : option_table()) {
    page += fmt::format(
        "\n## {}\n\nFor {}, unless a row says otherwise.\n\n| option | value | default | meaning "
        "|\n|---|---|---|---|\n",
        group.title, names_of(group.commands));
    for (const Option& option : group.options) {
      const bool usual = option.commands == group.commands;
      page += fmt::format("| `--{}` | {} | {} | {}{} |\n", option.name, values_of(option, ", "),
                          option.fallback, option.help,
                          usual ? "" : fmt::format(" For {}.", names_of(option.commands)));
    }
  }
  return page + spellings_section();
}

}  // namespace longtune
