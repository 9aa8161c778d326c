#include "diagnose/other_error.h"

#include <array>
#include <cctype>
#include <utility>

#include "diagnose/log_excerpt.h"

namespace longtune::logs {
namespace {

using Kind = OtherError::Kind;

// Where `KeyError: ...` starts. A rank or a time may come before it, but no word as in `raise`. A
// traceback may end in a class of any name.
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

Kind kind_of(std::string_view letters, bool is_an_exception) {
  if (contains_any(letters, {"error_file", "errors.html"})) return Kind::last_line;  // torchrun's
  if (contains_any(letters, {"childfailed", "calledprocess", "processexited", "(exitcode"}))
    return Kind::report;
  const bool may_follow =
      contains_any(letters, {"warn", "nccl", "gloo", "distributed.", "connection", "brokenpipe",
                             "eoferror", "dataloaderworker", "abruptly", "keyboardinterrupt"});
  if (is_an_exception || contains_any(letters, {"segmentationfault", "sigsegv", "cudaerror:"}))
    return may_follow ? Kind::fault : Kind::exception;
  if (contains(letters, "warning")) return Kind::last_line;
  if (contains_any(letters, {"error:", "fatal", "what():", "coredumped", "bypid", "ncclwarn"}))
    return Kind::fault;
  return contains_any(letters, {"error", "failed", "abort", "mostrecentcall"}) ? Kind::report
                                                                               : Kind::last_line;
}

// Of a long line, the part around its error.
std::string quote_of(std::string_view line) {
  constexpr size_t longest = 300;
  line.remove_prefix(line.find_first_not_of(' '));
  if (line.size() <= longest) return std::string{line};
  const size_t word = line.find("rror");
  const size_t start = word == nowhere || word < longest / 3 ? 0 : word - longest / 3;
  return std::string{line.substr(start, longest)} + (start + longest < line.size() ? "..." : "");
}

bool prints_a_loss(std::string_view letters) {
  const size_t at = letters.find("loss");
  const size_t value = at == nowhere ? at : letters.find_first_not_of("'\":=", at + 4);
  return value != nowhere && is_digit(letters[value]);
}

}  // namespace

OtherError find_other_error(std::string_view text,
                            const std::function<bool(std::string_view)>& is_known) {
  OtherError found;
  size_t last_step = 0;
  bool in_a_traceback = false;
  bool is_ignored = false;  // Python prints the errors of threads and destructors, and goes on.
  for (std::string_view rest = text; !rest.empty();) {
    const size_t at = text.size() - rest.size();
    const std::string_view line = take_line(rest);
    const std::string letters = squeezed(line);
    if (letters.empty()) continue;
    is_ignored = is_ignored || contains_any(letters, {"exceptionignored", "exceptioninthread"});
    const size_t exception = exception_in(line, in_a_traceback);
    in_a_traceback =
        exception == nowhere && (in_a_traceback || contains(letters, "recentcalllast"));
    Kind kind = kind_of(letters, exception != nowhere);
    if (exception != nowhere && std::exchange(is_ignored, false)) kind = Kind::report;
    if (exception == nowhere && prints_a_loss(letters)) {
      last_step = at;
      found.was_outlived = true;
    }
    if (kind < found.kind || (kind > Kind::last_line && is_known(letters))) continue;
    found = {kind, quote_of(line.substr(exception == nowhere ? 0 : exception)), at, last_step};
  }
  return found;
}

}  // namespace longtune::logs
