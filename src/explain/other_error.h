#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace longtune::logs {

// The most informative line about a failure, among the lines that contain no known error.
struct OtherError {
  enum class Kind {
    last_line,  // Nothing looks like an error.
    report,     // a launcher's report that something failed
    fault,      // an error message that may be harmless
    effect,     // an exception that may follow from another error
    exception   // an exception or a crash in the job itself
  };

  Kind kind = Kind::last_line;
  std::string quote;
  size_t at = 0;                  // where its line starts
  bool may_be_the_cause = false;  // Its kind is `exception`, and no loss was printed after it.
};

// Returns the start of the last line that prints a loss, or 0. Training was still running there.
size_t last_step_in(std::string_view text);

// `is_known` takes a squeezed line.
OtherError find_other_error(std::string_view text,
                            const std::function<bool(std::string_view)>& is_known);

}  // namespace longtune::logs
