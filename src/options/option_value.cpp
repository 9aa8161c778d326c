#include "options/option_value.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace longtune {
namespace {

// Reads one option's value.
class Reader {
 public:
  Reader(const Option& option, const Json& value)
      : option_(option), value_(value), text_(as_typed(value)) {}

  Json read() const {
    switch (option_.type) {
      case Type::flag:
        return flag();
      case Type::integer:
      case Type::tokens:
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
      case Type::objects:
        return asks_for_nothing() ? Json{} : objects();
      case Type::texts:
        return asks_for_nothing() ? Json{} : texts();
      case Type::ids:
        return asks_for_nothing() ? Json{} : ids();
      case Type::text:
        break;
    }
    if (value_.is_structured()) reject("a word or a path");
    if (text_.empty()) refuse("--{} is empty. Fill it in, or leave it out.", option_.name);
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
    auto [value, rest] = leading_number();
    const bool counts_tokens = option_.type == Type::tokens;
    if (const std::string unit = lower_case(rest); counts_tokens && (unit == "k" || unit == "m")) {
      value *= unit == "k" ? 0x1p10 : 0x1p20;
      rest = {};
    }
    const bool whole = counts_tokens || option_.type == Type::integer;
    if (rest.empty() && value >= option_.least && value <= option_.most &&
        (!whole || value == std::floor(value))) {
      return value;
    }
    const bool bounded = option_.most < std::numeric_limits<double>::max();
    reject(fmt::format("a {} from {}{}{}", whole ? "whole number" : "number", option_.least,
                       bounded ? fmt::format(" to {}", option_.most) : " up",
                       counts_tokens ? ", such as 4096, 128K or 1M" : ""));
  }

  std::vector<double> numbers() const {
    Json texts = Json::array();
    for (const Json& item : value_.is_array() ? value_ : Json::array({value_})) {
      texts.push_back(as_typed(item));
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
    if (const auto flag = as_flag(text_); flag && std::ranges::count(option_.choices, "true") > 0)
      return *flag ? "true" : "false";
    const std::string word = value_ == false ? "no" : text_;  // YAML reads a bare `no` as false.
    return checked_choice(value_.is_array() && value_.size() == 1 ? list().front() : word);
  }

  std::string checked_choice(const std::string& word) const {
    if (std::count(option_.choices.begin(), option_.choices.end(), word) > 0) return word;
    for (const auto& [former, present] : option_.former_choices) {
      if (word == former) return std::string{present};
    }
    if (std::ranges::count(option_.split_dependent, word) > 0) {
      refuse(
          "--{} {} is not supported: its result depends on how a step is split into micro-batches "
          "and devices, which must never change the answer. Use one of: {}.",
          option_.name, word, fmt::join(option_.choices, ", "));
    }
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

  bool asks_for_nothing() const {
    const std::array<std::string_view, 5> nothing{"", "[]", "{}", "false", "none"};
    return std::ranges::count(nothing, lower_case(text_)) > 0;
  }

  // The value as a list or an object, if it is one or is the JSON text of one.
  std::optional<Json> structured() const {
    if (value_.is_structured()) return std::optional<Json>{std::in_place, value_};
    if (!Json::accept(text_)) return {};
    Json json = parse_json(text_, fmt::format("--{}", option_.name));
    if (!json.is_structured()) return {};
    return std::optional<Json>{std::in_place, std::move(json)};
  }

  Json texts() const {
    const auto is_text = [](const Json& item) {
      return item.is_string() && !item.get_ref<const std::string&>().empty();
    };
    const std::optional<Json> items = structured();
    // On the command line, a token such as [1] is not a list.
    if (items && items->is_array() && std::all_of(items->begin(), items->end(), is_text))
      return *items;
    if (!value_.is_string()) reject("a list of names");
    if (text_.starts_with("['") || text_.starts_with("[\""))
      reject(R"(words with spaces between them, or a JSON list of texts such as ["a", "b"])");
    return list();
  }

  // Whoever uses them checks the items, as they would those of an adapter's config.
  Json ids() const {
    if (const std::optional<Json> items = structured()) return *items;
    const std::string listed =
        fmt::format("[{}]", fmt::join(Reader{option_, Json(text_)}.list(), ","));
    if (!Json::accept(listed)) reject("a list of token ids, or a JSON object of such lists");
    return parse_json(listed, fmt::format("--{}", option_.name));
  }

  Json object() const {
    Json json = parse_json(text_, fmt::format("--{}", option_.name));
    if (!json.is_object()) reject("a JSON object");
    return json;
  }

  Json objects() const {
    const std::optional<Json> items = structured();
    const auto is_object = [](const Json& item) { return item.is_object(); };
    if (!items || !items->is_array() || !std::all_of(items->begin(), items->end(), is_object))
      reject("a JSON list of objects");
    return *items;
  }

  const Option& option_;
  const Json& value_;
  std::string text_;
};

}  // namespace

Json read_value(const Option& option, const Json& value) { return Reader{option, value}.read(); }

std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::string as_typed(const Json& value) {
  return value.is_string() ? value.get<std::string>() : json_text(value);
}

bool is_unset(const Json& value) { return value.is_null() || value == "None"; }

std::optional<bool> as_flag(std::string_view word) {
  const std::string lower = lower_case(word);
  if (lower == "true" || lower == "yes" || lower == "1") return true;
  if (lower == "false" || lower == "no" || lower == "0") return false;
  return {};
}

}  // namespace longtune
