#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace longtune::logs {

// Fills the buffer with a log's next bytes and returns their number, which is 0 at the end.
using Source = std::function<size_t(std::span<char>)>;

// Reads a log of any size in bounded memory. What remains is its start, its end, and the
// surroundings of each phrase's last occurrence, as lines of printable ASCII. Phrases match as
// `squeezed` text, and must then have from 8 to 64 letters.
std::string excerpt_of(const Source& source, const std::vector<std::string_view>& phrases);

// In lower case, without white space, and with / for \. A terminal may wrap a line even inside a
// word, so this is the form in which text is searched.
std::string squeezed(std::string_view text);

inline constexpr size_t nowhere = std::string_view::npos;

inline std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

inline bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(text, part); });
}

inline bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

}  // namespace longtune::logs
