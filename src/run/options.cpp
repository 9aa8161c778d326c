#include "run/options.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "run/dialects.h"
#include "run/spellings.h"

namespace longtune {
namespace {

std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

// Reads one option's value.
class Reader {
 public:
  Reader(const Option& option, const Json& value)
      : option_(option),
        value_(value),
        text_(value.is_string() ? value.get<std::string>() : json_text(value)) {}

  Json read() const {
    switch (option_.type) {
      case Type::flag:
        return flag();
      case Type::integer:
        return std::llround(number());
      case Type::number:
        return number();
      case Type::numbers:
        return numbers();
      case Type::size:
        return size();
      case Type::choice:
        return choice();
      case Type::list:
        return list();
      case Type::object:
        return object();
      case Type::text:
        break;
    }
    if (value_.is_structured() || text_.empty()) reject("a word or a path");
    return text_;
  }

 private:
  [[noreturn]] void reject(std::string_view wanted) const {
    refuse("--{} is {}, but must be {}.", option_.name, shown(value_), wanted);
  }

  // The number that the text starts with, or NaN, and the rest of the text.
  std::pair<double, std::string_view> leading_number() const {
    double number = NAN;
    const char* end = text_.data() + text_.size();
    const char* rest = std::from_chars(text_.data(), end, number).ptr;
    return {number, {rest, end}};
  }

  bool flag() const {
    const auto value = as_flag(text_);
    if (!value) reject("true or false");
    return *value;
  }

  double number() const {
    const auto [value, rest] = leading_number();
    const bool whole = option_.type == Type::integer;
    if (rest.empty() && value >= option_.least && value <= option_.most &&
        (!whole || value == std::floor(value))) {
      return value;
    }
    const bool bounded = option_.most < std::numeric_limits<double>::max();
    reject(fmt::format("a {} from {}{}", whole ? "whole number" : "number", option_.least,
                       bounded ? fmt::format(" to {}", option_.most) : " up"));
  }

  std::vector<double> numbers() const {
    Json texts = Json::array();
    for (const Json& item : value_.is_array() ? value_ : Json::array({value_})) {
      texts.push_back(item.is_string() ? item : Json(json_text(item)));
    }
    std::vector<double> all;
    for (const std::string& word : Reader{option_, texts}.list())
      all.push_back(Reader{option_, Json(word)}.number());
    return all;
  }

  int64_t size() const {
    const auto [value, rest] = leading_number();
    std::string unit = lower_case(rest);
    std::erase(unit, ' ');
    double bytes = unit.empty() || unit == "b" ? value : NAN;
    double power = 0;
    for (const std::string prefix : {"k", "m", "g", "t"}) {
      ++power;
      if (unit == prefix || unit == prefix + "ib") bytes = value * std::pow(1024, power);
      if (unit == prefix + "b") bytes = value * std::pow(1000, power);
    }
    if (std::isnan(bytes) || bytes < 1 || bytes > 0x1p60) reject("a size such as 24GiB or 512MiB");
    return static_cast<int64_t>(bytes);
  }

  std::string choice() const {
    const std::string word = value_ == false ? "no" : text_;  // YAML reads a bare `no` as false.
    return checked_choice(value_.is_array() && value_.size() == 1 ? list().front() : word);
  }

  std::string checked_choice(const std::string& word) const {
    if (std::count(option_.choices.begin(), option_.choices.end(), word) > 0) return word;
    reject(fmt::format("one of: {}", fmt::join(option_.choices, ", ")));
  }

  std::vector<std::string> list() const {
    std::vector<std::string> words{""};
    for (const Json& item : value_.is_array() ? value_ : Json::array({value_})) {
      if (!item.is_string()) reject("a list of names");
      for (const char letter : item.get<std::string>() + ",") {
        if (letter == ',' || letter == ' ') {
          words.emplace_back();
        } else {
          words.back() += letter;
        }
      }
    }
    std::erase(words, "");
    if (option_.type == Type::list && !option_.choices.empty()) {
      std::ranges::for_each(words, [&](const std::string& word) { checked_choice(word); });
    } else if (words.empty()) {
      reject("a list of names");
    }
    return words;
  }

  Json object() const {
    Json json = parse_json(text_, fmt::format("--{}", option_.name));
    if (!json.is_object()) reject("a JSON object");
    return json;
  }

  const Option& option_;
  const Json& value_;
  std::string text_;
};

}  // namespace

std::optional<bool> as_flag(std::string_view word) {
  const std::string lower = lower_case(word);
  if (lower == "true" || lower == "yes" || lower == "1") return true;
  if (lower == "false" || lower == "no" || lower == "0") return false;
  return {};
}

Options::Options(Call call, const Json& given) : call_(call), values_(std::make_shared<Json>()) {
  const auto set_default = [&](const Option& option) {
    (*values_)[std::string{option.name}] =
        option.fallback.empty() ? Json{} : Reader{option, Json(option.fallback)}.read();
  };
  // An option that the call lacks is as it is for the first command that has it.
  for (const OptionGroup& group : option_table()) {
    for (const Option& option : group.options) {
      if (call.is_among(option.commands) || !values_->contains(option.name)) set_default(option);
    }
  }
  (*values_)["command"] = name_in(command_names, call.command);
  (*values_)["card"] = 0;
  read_given({given, "The options"});
  take_other_defaults();
}

void Options::give(const Option& option, const Json& value) {
  settle(option.name, Reader{option, value}.read());
  given_[std::string{option.name}] =
      value.is_string() ? value.get<std::string>() : json_text(value);
}

void Options::read_given(const Fields& given) {
  std::map<Spelling::Kind, std::vector<std::string_view>> unused;
  for (const std::string& name : given.keys()) {
    const Meaning meaning = meaning_of(call_, name);
    if (!given.has(name) || given.at(name) == "None") continue;
    const Json value = meaning.translate(given.at(name));
    spelled_[std::string{meaning.name()}] = json_text(given.at(name));
    meaning.option != nullptr ? give(*meaning.option, value)
                              : unused[meaning.spelling->kind].push_back(meaning.name());
  }
  if (const auto& names = unused[Spelling::Kind::replaced]; !names.empty())
    notes_.push_back(fmt::format("The planner takes the place of {}.", fmt::join(names, ", ")));
  if (const auto& names = unused[Spelling::Kind::harmless]; !names.empty())
    notes_.push_back(fmt::format("No effect here: {}.", fmt::join(names, ", ")));
}

void Options::take_other_defaults() {
  for (const Dialect& dialect : dialects_of(*this)) {
    std::vector<std::string> taken;
    for (const auto& [name, value] : dialect.defaults) {
      const Option* option = own_option(call_, name);
      if (given(name) || option == nullptr) continue;
      give(*option, value);
      taken.push_back(fmt::format("--{} {}", name, value));
    }
    if (!taken.empty())
      notes_.push_back(fmt::format("As in {}: {}.", dialect.tool, fmt::join(taken, " ")));
  }
}

Json Options::as_spelled(std::string_view name) const {
  return spelled(name) ? Json::parse(spelled_.find(name)->second) : Json{};
}

Options Options::with(const Json& changes) const {
  Options changed = *this;
  changed.values_ = std::make_shared<Json>(*values_);
  for (const auto& change : changes.items()) {
    changed.settle(change.key(), change.value());
    changed.given_[change.key()] = json_text(change.value());
    if (change.value().is_null()) changed.given_.erase(change.key());
  }
  return changed;
}

std::vector<std::string> Options::words_for(Call call) const {
  std::vector<std::string> words;
  for (const Option* option : options_of(call)) {
    const std::string_view name = option->name;
    if (!given(name)) continue;
    const std::string& typed = given_.find(name)->second;
    words.push_back(fmt::format("--{}", name));
    if (option->type == Type::list) {
      words.push_back(fmt::format("{}", fmt::join(list(name), ",")));
    } else if (option->type == Type::numbers) {
      words.push_back(fmt::format("{}", fmt::join(at(name).get<std::vector<double>>(), ",")));
    } else if (option->type == Type::choice) {
      words.push_back(text(name));
    } else if (typed.starts_with("--")) {
      words.back() += "=" + typed;
    } else if (option->type != Type::flag || !flag(name)) {
      words.push_back(typed);
    }
  }
  return words;
}

void Options::settle(std::string_view name, const Json& value) {
  values_->at(std::string{name}) = value;
}

const Json& Options::at(std::string_view name) const { return values_->at(std::string{name}); }

bool Options::has(std::string_view name) const { return !at(name).is_null(); }

bool Options::flag(std::string_view name) const { return at(name).get<bool>(); }

int64_t Options::integer(std::string_view name) const { return at(name).get<int64_t>(); }

std::optional<int64_t> Options::optional_integer(std::string_view name) const {
  return has(name) ? std::optional{integer(name)} : std::nullopt;
}

double Options::number(std::string_view name) const { return at(name).get<double>(); }

std::string Options::text(std::string_view name) const {
  return has(name) ? at(name).get<std::string>() : "";
}

std::vector<std::string> Options::list(std::string_view name) const {
  return at(name).get<std::vector<std::string>>();
}

}  // namespace longtune
