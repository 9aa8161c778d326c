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
    fault,      // which may follow from another rank's, or be harmless
    exception   // or a crash, of the job itself
  };

  Kind kind = Kind::last_line;
  std::string quote;
  size_t at = 0;              // where its line starts
  size_t last_step = 0;       // where the last loss before it was printed
  bool was_outlived = false;  // A loss was printed after it.

  bool may_be_the_cause() const { return kind == Kind::exception && !was_outlived; }
};

// `is_known` takes a squeezed line.
OtherError find_other_error(std::string_view text,
                            const std::function<bool(std::string_view)>& is_known);

}  // namespace longtune::logs
