#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace longtune {

inline constexpr int64_t mebibyte = 1 << 20;
inline constexpr int64_t gibibyte = 1 << 30;

std::string grouped(int64_t number);        // 1,048,576
std::string size_text(int64_t bytes);       // 1.50 GiB
std::string duration_text(double seconds);  // 2 min 5 s
// Quoted, if need be, as one word of a shell command.
std::string shell_word(std::string_view text);
// "1 sample", "2,000 samples".
std::string counted(int64_t number, std::string_view noun);
// For PyTorch's messages, whose further lines are a stack trace.
inline std::string_view first_line(std::string_view text) {
  return text.substr(0, text.find('\n'));
}

// An enum's names are a list in the order of its values.
template <typename Enum, typename Names>
std::optional<Enum> named(const Names& names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

template <typename Enum, typename Names>
std::string_view name_in(const Names& names, Enum value) {
  return names.at(static_cast<size_t>(value));
}

}  // namespace longtune
