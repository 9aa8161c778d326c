#include "explain/log_excerpt.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <map>

#include "core/error.h"

namespace longtune::logs {
namespace {

constexpr size_t page_bytes = 64 << 10;  // more than a traceback
constexpr int64_t opening_pages = 4;
constexpr size_t longest_phrase = 64;

// Maps each byte to its replacement, or to 0 if it is dropped. Every message of interest is ASCII,
// so dropping zero bytes also handles UTF-16.
constexpr std::array<char, 256> plain_letters = [] {
  std::array<char, 256> letters{};
  for (size_t byte = ' '; byte <= '~'; ++byte) letters[byte] = static_cast<char>(byte);
  for (size_t first_byte = 0xC3; first_byte <= 0xF4; ++first_byte) letters[first_byte] = '?';
  letters[0xEF] = 0;                                    // the byte order mark
  letters['\t'] = letters[0xC2] = letters[0xE2] = ' ';  // no-break spaces, box drawing and bars
  letters['\n'] = letters['\r'] = '\n';
  return letters;
}();

constexpr std::array<char, 256> squeezed_letters = [] {
  std::array<char, 256> letters{};
  for (size_t byte = '!'; byte <= '~'; ++byte) {
    letters[byte] = static_cast<char>(byte >= 'A' && byte <= 'Z' ? byte - 'A' + 'a' : byte);
  }
  letters['\\'] = '/';
  return letters;
}();

// The loop has no branch, because every byte of the log passes through it.
void append_translated(std::string& text, std::string_view bytes,
                       const std::array<char, 256>& letters) {
  const size_t before = text.size();
  text.resize(before + bytes.size());
  char* end = text.data() + before;
  for (const unsigned char byte : bytes) {
    const char letter = letters[byte];
    *end = letter;
    end += letter != 0 ? 1 : 0;
  }
  text.resize(static_cast<size_t>(end - text.data()));
}

// Removes terminal escape sequences, which may span two chunks.
class Cleaner {
 public:
  void append(std::string& text, std::string_view bytes) {
    while (!bytes.empty()) {
      if (state_ == State::text) {
        const size_t run = std::min(bytes.find('\x1b'), bytes.size());
        append_translated(text, bytes.substr(0, run), plain_letters);
        bytes.remove_prefix(run);
        if (bytes.empty()) return;
      }
      if (bytes.front() == '\n') text += '\n';
      if (bytes.front() != 0) state_ = after(bytes.front());
      bytes.remove_prefix(1);
    }
  }

 private:
  enum class State { text, escape, parameters, title };

  State after(char byte) const {
    if (byte == '\x1b') return State::escape;
    if (byte == '\n' || byte == '\a') return State::text;
    if (state_ == State::title) return State::title;
    if (state_ == State::escape && byte == ']') return State::title;
    if (state_ == State::escape && (byte == '[' || byte == '(')) return State::parameters;
    return state_ == State::parameters && byte >= ' ' && byte < '@' ? state_ : State::text;
  }

  State state_ = State::text;
};

// Looks for all phrases in one pass, by a hash of their last eight letters.
class Spotter {
 public:
  explicit Spotter(const std::vector<std::string_view>& phrases) {
    for (const std::string_view phrase : phrases) {
      const std::string& letters = phrases_.emplace_back(squeezed(phrase));
      ensure(letters.size() >= tail && letters.size() <= longest_phrase, "a phrase can be hashed");
      ends_a_phrase_[hash_before(letters.data() + letters.size())] = true;
    }
  }

  // Notes the page's number for each phrase that ends on it.
  void scan(std::vector<int64_t>& last_pages, std::string_view page, int64_t number) {
    text_.erase(0, text_.size() - longest_phrase);
    append_translated(text_, page, squeezed_letters);
    const std::string_view text = text_;
    for (size_t end = longest_phrase + 1; end <= text.size(); ++end) {
      if (!ends_a_phrase_[hash_before(text.data() + end)]) continue;
      for (size_t index = 0; index < phrases_.size(); ++index) {
        if (last_pages[index] != number && text.substr(0, end).ends_with(phrases_[index])) {
          last_pages[index] = number;
        }
      }
    }
  }

 private:
  static constexpr size_t tail = sizeof(uint64_t);
  static constexpr unsigned hash_bits = 15;

  static size_t hash_before(const char* end) {
    uint64_t letters = 0;
    std::memcpy(&letters, end - tail, tail);
    return (letters * 0x9E3779B97F4A7C15U) >> (64 - hash_bits);
  }

  std::vector<std::string> phrases_;
  std::array<bool, size_t{1} << hash_bits> ends_a_phrase_{};
  std::string text_ = std::string(longest_phrase, ' ');
};

}  // namespace

std::string excerpt_of(const Source& source, const std::vector<std::string_view>& phrases) {
  Cleaner cleaner;
  Spotter spotter{phrases};
  std::vector<char> chunk(page_bytes);
  std::vector<int64_t> last_pages(phrases.size(), 0);
  std::map<int64_t, std::string> pages;
  bool goes_on = true;
  for (int64_t number = 0; goes_on; ++number) {
    std::string& page = pages[number];
    while (goes_on && page.size() < page_bytes) {
      const size_t count = source(chunk);
      cleaner.append(page, {chunk.data(), count});
      goes_on = count > 0;
    }
    spotter.scan(last_pages, page, number);
    std::erase_if(pages, [&](const auto& kept) {
      const auto is_near = [&](int64_t other) { return std::abs(kept.first - other) <= 1; };
      return kept.first >= opening_pages && !is_near(number) &&
             std::ranges::none_of(last_pages, is_near);
    });
  }
  std::string excerpt;
  for (const auto& [number, page] : pages) {
    excerpt += page;
    if (!pages.contains(number + 1)) excerpt += '\n';
  }
  return excerpt;
}

std::string squeezed(std::string_view text) {
  std::string letters;
  append_translated(letters, text, squeezed_letters);
  return letters;
}

}  // namespace longtune::logs
