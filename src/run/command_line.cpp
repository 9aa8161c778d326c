#include "run/command_line.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "run/options.h"
#include "run/spellings.h"

namespace longtune {
namespace {

using Words = std::span<const std::string>;

constexpr std::string_view overview = R"(Usage: longtune COMMAND [CONFIG_FILE] [--OPTION VALUE]...

  sft        Fine-tunes a model, fully or with LoRA.
  dpo        Trains it on pairs of a chosen and a rejected answer.
  spin       Trains it by self-play.
  embed      Turns it into a text encoder.
  chat       Talks to a model in the terminal.
  generate   Answers each row of a data set.
  encode     Writes a vector for each text of a data set.
  plan ...   Says whether one of those fits this machine, and how.
  merge      Folds an adapter into its model.
  doctor     Says whether this machine can train.
  explain    Names the cause of another trainer's failed run, from its log.

longtune COMMAND --help lists a command's options.)";

constexpr std::string_view how_to_spell =
    R"(Write an option with `-` or `_`, as `--a=b` or `--a b`. A flag may stand bare, or take `true` or
`false`. Lists take spaces or commas. `--config FILE`, which may repeat, or a lone file argument
reads options from YAML or JSON; later files win, and the command line wins over all.)";

bool is_option(const std::string& word) { return word.starts_with("--"); }

std::string values_of(const Option& option, std::string_view separator) {
  constexpr std::array<std::string_view, 9> types{"",     "N", "X",        "X ...", "SIZE",
                                                  "TEXT", "",  "NAME ...", "JSON"};
  return fmt::format("{}{}", name_in(types, option.type), fmt::join(option.choices, separator));
}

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

std::string take_word(Words& words) { return std::exchange(words, words.subspan(1)).front(); }

std::string take_value(std::string_view name, Words& words) {
  if (words.empty() || is_option(words.front())) refuse("--{} needs a value.", name);
  return take_word(words);
}

Json take_values(const Meaning& meaning, Words& words) {
  if (meaning.option == nullptr ||
      (meaning.spelling != nullptr && !meaning.spelling->values.empty())) {
    return !words.empty() && !is_option(words.front()) ? take_word(words) : "true";
  }
  const Option& option = *meaning.option;
  if (option.type == Type::flag) {
    return !words.empty() && as_flag(words.front()) ? take_word(words) : "true";
  }
  // DeepSpeed-Chat's is a flag.
  if (option.name == "offload" && (words.empty() || is_option(words.front()))) return "auto";
  std::string value = take_value(option.name, words);
  while ((option.type == Type::list || option.type == Type::numbers) && !words.empty() &&
         !is_option(words.front())) {
    value += "," + take_word(words);
  }
  return value;
}

bool names_a_config(const std::string& word) {
  return word.ends_with(".yaml") || word.ends_with(".yml") || word.ends_with(".json");
}

}  // namespace

Json parse_command_line(Words words) {
  const bool wants_help = std::any_of(words.begin(), words.end(), [](const std::string& word) {
    return word == "--help" || word == "-h";
  });
  if (!words.empty() && words.front() == "--version")
    return {{"text", "longtune " LONGTUNE_VERSION}};
  if (words.empty()) refuse("Name a command. {}", overview);

  std::string name = take_word(words);
  if (name == "plan" && !words.empty() && !words.front().starts_with('-')) {
    name += " " + take_word(words);
  }
  if (wants_help && (name == "plan" || name.starts_with('-'))) return {{"text", overview}};
  const Call call = find_call(name);
  if (wants_help) return {{"text", help(call)}};

  Json parsed{{"command", name}, {"config_files", Json::array()}, {"options", Json::object()}};
  while (!words.empty()) {
    const std::string word = take_word(words);
    if (!is_option(word) && call.command == Command::explain) {
      if (parsed["options"].contains("log")) refuse("{} is a second log. Give one.", shown(word));
      parsed["options"]["log"] = word;
      continue;
    }
    if (!is_option(word)) {
      if (!names_a_config(word)) {
        refuse("{} is no option, no value of one, and no YAML or JSON file.", shown(word));
      }
      parsed["config_files"].push_back(word);
      continue;
    }
    const size_t equals = word.find('=');
    const std::string key = word.substr(2, equals - 2);
    const bool attached = equals != std::string::npos;
    if (key == "config") {
      parsed["config_files"].push_back(attached ? word.substr(equals + 1) : take_value(key, words));
      continue;
    }
    const Meaning meaning = meaning_of(call, key);
    const std::string known{meaning.name()};
    parsed["options"].erase(known);  // The last one counts, under whichever name.
    parsed["options"][known] =
        attached ? Json(word.substr(equals + 1)) : take_values(meaning, words);
  }
  return parsed;
}

std::string options_page() {
  std::string page = fmt::format(
      "# Options\n\n<!-- Written by scripts/write-options from src/run/option_table.cpp. -->\n\n"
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
