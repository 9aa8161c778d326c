#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace longtune::logs {

// The line that says most about a failure, of those that have no known error.
struct OtherError {
  enum class Kind {
    last_line,  // Nothing looks like an error.
    report,     // that something failed, as a launcher gives it
    fault,      // which may be harmless
    effect,     // an exception that may follow from another error
    exception   // or a crash, of the job itself
  };

  Kind kind = Kind::last_line;
  std::string quote;
  size_t at = 0;                  // where its line starts
  bool may_be_the_cause = false;  // It is of the last kind, and no loss was printed after it.
};

// Where the last line that prints a loss starts, or 0. Training went on until there.
size_t last_step_in(std::string_view text);

// `is_known` takes a squeezed line.
OtherError find_other_error(std::string_view text,
                            const std::function<bool(std::string_view)>& is_known);

}  // namespace longtune::logs
