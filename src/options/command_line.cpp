#include "options/command_line.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "options/help.h"
#include "options/option_value.h"
#include "options/options.h"
#include "options/settings_json.h"
#include "options/spellings.h"

namespace longtune {
namespace {

using Words = std::span<const std::string>;

bool is_option(const std::string& word) { return word.starts_with("--"); }

bool names_yaml(const std::string& word) {
  const std::string name = lower_case(word);
  return name.ends_with(".yaml") || name.ends_with(".yml");
}

bool names_a_config(const std::string& word) {
  return names_yaml(word) || lower_case(word).ends_with(".json");
}

// Another tool's option may be a flag without a value, and the next word a config file.
bool is_value_of(const Spelling& spelling, const std::string& word) {
  const bool needs_a_value = spelling.kind == Spelling::Kind::lacking && spelling.ours != "true";
  const bool takes_a_file =
      std::ranges::any_of(std::array{"config", "deepspeed", "path"},
                          [&](const char* end) { return spelling.name.ends_with(end); });
  return !is_option(word) && (needs_a_value || takes_a_file || !names_a_config(word));
}

std::string take_word(Words& words) { return std::exchange(words, words.subspan(1)).front(); }

std::string take_value(std::string_view name, Words& words) {
  if (words.empty() || is_option(words.front())) refuse("--{} needs a value.", name);
  return take_word(words);
}

// Any number of words may belong to an option that we do not know.
std::string take_unknown_values(Words& words) {
  std::vector<std::string> values;
  while (!words.empty() && !is_option(words.front()) && !names_yaml(words.front()))
    values.push_back(take_word(words));
  return fmt::format("{}", fmt::join(values, ","));
}

Json take_values(const Meaning& meaning, Words& words) {
  if (meaning.option == nullptr ||
      (meaning.spelling != nullptr && !meaning.spelling->values.empty())) {
    return !words.empty() && is_value_of(*meaning.spelling, words.front()) ? take_word(words)
                                                                           : "true";
  }
  const Option& option = *meaning.option;
  if (option.type == Type::flag) {
    const bool has_a_value = !words.empty() && (as_flag(words.front()) || is_unset(words.front()));
    return has_a_value ? take_word(words) : "true";
  }
  // DeepSpeed-Chat's --offload is a flag without a value.
  if (option.name == "offload" && (words.empty() || is_option(words.front()))) return "auto";
  std::string value = take_value(option.name, words);
  const std::array lists{Type::list, Type::numbers, Type::texts, Type::ids};
  while (std::ranges::count(lists, option.type) > 0 && !words.empty() &&
         !is_option(words.front())) {
    if (!option.choices.empty() && Path{words.front()}.has_extension()) break;  // a config file
    value += "," + take_word(words);
  }
  return value;
}

// An option of training takes the same words where it has no effect.
std::optional<Meaning> meaning_to_parse(Call call, std::string_view name) {
  const std::optional<Meaning> meaning = find_meaning(call, name);
  const bool is_of_training = meaning && meaning->is(Spelling::Kind::of_training);
  return is_of_training ? find_meaning({Command::sft}, name) : meaning;
}

// The flag that --no_NAME turns off. A name such as no_cuda is an option by itself.
std::optional<Meaning> negated_flag(Call call, const std::string& key) {
  const bool negates = key.starts_with("no_") || key.starts_with("no-");
  if (!negates || find_meaning(call, key)) return {};
  const std::optional<Meaning> meaning = meaning_to_parse(call, key.substr(3));
  if (meaning && !meaning->can_be_off())
    refuse("--{} cannot turn --{} off, because that is no flag.", key, meaning->name());
  return meaning;
}

// Reads the option that the word names, and takes its values from the words that follow.
void take_option(Json& parsed, Call call, const std::string& word, Words& words) {
  const size_t equals = word.find('=');
  const std::string key = word.substr(2, equals - 2);
  const bool attached = equals != std::string::npos;
  if (key == "config") {
    parsed["config_files"].push_back(attached ? word.substr(equals + 1) : take_value(key, words));
    return;
  }
  const auto set = [&](std::string_view name, Json value) {
    parsed["options"].erase(std::string{name});  // The last one counts, under whichever name.
    parsed["options"][std::string{name}] = std::move(value);
  };
  if (const std::optional<Meaning> flag = negated_flag(call, key)) {
    if (attached || (!words.empty() && as_flag(words.front())))
      refuse("--{} takes no value. Write it alone, or give the value to --{}.", key, flag->name());
    return set(flag->name(), "false");
  }
  const std::optional<Meaning> meaning = meaning_to_parse(call, key);
  set(meaning ? meaning->name() : key, attached  ? Json(word.substr(equals + 1))
                                       : meaning ? take_values(*meaning, words)
                                                 : Json(take_unknown_values(words)));
}

bool lacks_data(const Options& options) {
  const auto is_given = [&](std::string_view name) { return options.has(name); };
  const bool scores_others = options.command() == Command::eval &&
                             (options.flag("needle") || options.has("eval_dataset_name"));
  return options.command() != Command::chat && !scores_others &&
         std::ranges::none_of(data_source_options, is_given);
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
  if (wants_help && name.starts_with('-')) return {{"text", overview}};
  if (wants_help && name == "plan") return {{"text", help_on_plans()}};
  const Call call = find_call(name);
  if (wants_help) return {{"text", help(call)}};

  Json parsed{{"command", name}, {"config_files", Json::array()}, {"options", Json::object()}};
  while (!words.empty()) {
    const std::string word = take_word(words);
    if (is_option(word)) {
      take_option(parsed, call, word, words);
    } else if (call.command == Command::explain) {
      if (parsed["options"].contains("log")) refuse("{} is a second log. Give one.", shown(word));
      parsed["options"]["log"] = word;
    } else if (call.command == Command::report) {
      Json& runs = parsed["options"]["runs"];
      if (runs.is_string()) refuse("Give the runs with --runs or without it, but all in one way.");
      runs.push_back(word);
    } else if (names_a_config(word)) {
      parsed["config_files"].push_back(word);
    } else {
      refuse("{} is no option, no value of one, and no YAML or JSON file.{}", shown(word),
             find_meaning(call, word) ? fmt::format(" Did you mean --{}?", word) : "");
    }
  }
  return parsed;
}

std::string command_to_run(const Settings& settings, DeviceCount device_count, bool has_model) {
  const Options options = current_options(settings);
  const Call call{options.command()};
  std::vector<std::string> words{"longtune", call.name()};
  const int64_t hosts = device_count.hosts();
  if (hosts > 1) {
    words.insert(words.begin(), {"torchrun", "--nnodes", std::to_string(hosts), "--nproc_per_node",
                                 std::to_string(device_count.devices_a_host), "--rdzv_backend",
                                 "c10d", "--rdzv_endpoint", "FIRST_HOST", "-m"});
  }
  for (TypedOption& typed : options.typed_for(call)) {
    if (typed.name == "model_name_or_path" && !has_model) typed.value = "MODEL";
    words.push_back(typed.for_a_shell());
  }
  if (lacks_data(options)) words.insert(words.end(), {"--dataset_name", "DATA"});
  if (settings.reinforces() && !options.has("reward_funcs"))
    words.insert(words.end(), {"--reward_funcs", "MODULE.FUNCTION"});
  if (own_option(call, "output_file") != nullptr && !options.has("output_file") &&
      !options.has("prompt"))
    words.insert(words.end(), {"--output_file", "OUT"});
  if (hosts == 1 && options.has("hardware") && !options.given("devices")) {
    words.insert(words.end(), {"--devices", std::to_string(device_count.devices)});
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::string command_to_plan(const Settings& settings) {
  const Options options = current_options(settings);
  const Call call{options.command(), true};
  std::string command = "longtune " + call.name();
  for (const TypedOption& typed : options.typed_for(call)) command += " " + typed.for_a_shell();
  return command;
}

}  // namespace longtune
