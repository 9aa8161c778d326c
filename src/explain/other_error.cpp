#include "explain/other_error.h"

#include <array>
#include <cctype>
#include <utility>

#include "explain/log_excerpt.h"

namespace longtune::logs {
namespace {

using Kind = OtherError::Kind;

// Finds where an exception such as `KeyError: ...` starts in the line. A rank or a timestamp may
// precede it, but not a word such as `raise`. At the end of a traceback, any class name counts.
size_t exception_in(std::string_view line, bool in_a_traceback) {
  constexpr std::array endings{"Error", "Exception", "Interrupt", "StopIteration"};
  for (size_t at = 0, end = 0; (at = line.find_first_not_of(' ', end)) != nowhere;) {
    const char before = end > 0 ? line[end - 1] : ':';
    end = std::min(line.find(' ', at), line.size());
    std::string_view name = line.substr(at, end - at);
    name.remove_prefix(name.rfind('.') + 1);
    const bool has_colon = name.ends_with(':');
    if (has_colon) name.remove_suffix(1);
    if (name.empty() || name == "Error" || std::islower(before) != 0) continue;
    const auto ends_it = [&](const char* ending) { return name.ends_with(ending); };
    if ((has_colon || end == line.size()) && std::ranges::any_of(endings, ends_it)) return at;
    const bool is_a_class = std::isupper(name.front()) != 0 && std::islower(name.back()) != 0;
    if (in_a_traceback && before == ':' && has_colon && is_a_class) return at;
  }
  return nowhere;
}

Kind kind_of_exception(std::string_view line, size_t at) {
  const std::string letters = squeezed(line.substr(at));
  if (contains_any(letters, {"childfailed", "calledprocess", "processexited"})) return Kind::report;
  if (contains(squeezed(line.substr(0, at)), "warn")) return Kind::fault;
  const bool may_follow = contains_any(
      letters, {"bypeer", "failedtorecv", "ncclerror", "ncclcommunicator", "brokenpipe", "eoferror",
                "exitedunexpectedly", "abruptly", "gotsignal", "keyboardinterrupt"});
  return may_follow ? Kind::effect : Kind::exception;
}

Kind kind_of(std::string_view letters) {
  if (contains_any(letters, {"error_file", "errors.html"})) return Kind::last_line;  // torchrun's
  if (contains(letters, "(exitcode")) return Kind::report;
  if (contains_any(letters, {"segmentationfault", "sigsegv", "cudaerror:"})) return Kind::exception;
  if (contains(letters, "warning")) return Kind::last_line;
  if (contains_any(letters, {"error:", "fatal", "what():", "coredumped", "bypid", "ncclwarn"}))
    return Kind::fault;
  return contains_any(letters, {"error", "failed", "abort", "mostrecentcall"}) ? Kind::report
                                                                               : Kind::last_line;
}

// Returns the line, or for a long line only the part around its error.
std::string quote_of(std::string_view line) {
  constexpr size_t longest = 300;
  line.remove_prefix(line.find_first_not_of(' '));
  if (line.size() <= longest) return std::string{line};
  const size_t word = line.find("rror");
  const size_t start = word == nowhere || word < longest / 3 ? 0 : word - longest / 3;
  return std::string{line.substr(start, longest)} + (start + longest < line.size() ? "..." : "");
}

}  // namespace

size_t last_step_in(std::string_view text) {
  size_t last = 0;
  // The last progress bar does not count, because a bar is drawn once more when its process dies.
  size_t last_bar = 0;
  bool is_code = false;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    const std::string letters = squeezed(take_line(rest));
    const size_t word = letters.find("loss");
    const size_t value = word == nowhere ? word : letters.find_first_not_of("'\":=", word + 4);
    if (!is_code && value != nowhere && is_digit(letters[value]))
      last = std::max(last, contains(letters, "%|") ? std::exchange(last_bar, at) : at);
    is_code = contains(letters, "\",line");
  }
  return last;
}

OtherError find_other_error(std::string_view text,
                            const std::function<bool(std::string_view)>& is_known) {
  OtherError found;
  bool in_a_traceback = false;
  bool is_ignored = false;  // Python prints the errors of threads and destructors, and continues.
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    const std::string_view line = take_line(rest);
    const std::string letters = squeezed(line);
    if (letters.empty()) continue;
    is_ignored = is_ignored || contains_any(letters, {"exceptionignored", "exceptioninthread"});
    const size_t exception = exception_in(line, in_a_traceback);
    in_a_traceback =
        exception == nowhere && (in_a_traceback || contains(letters, "recentcalllast"));
    Kind kind = exception == nowhere ? kind_of(letters) : kind_of_exception(line, exception);
    if (exception != nowhere && std::exchange(is_ignored, false))
      kind = std::min(kind, Kind::effect);
    if (kind < found.kind || (kind > Kind::last_line && is_known(letters))) continue;
    found = {kind, quote_of(line.substr(exception == nowhere ? 0 : exception)), at};
  }
  return found;
}

}  // namespace longtune::logs
