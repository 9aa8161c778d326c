#pragma once

#include <stdexcept>
#include <string>

namespace longtune {

// The command line's exit code for each kind of failure.
enum class Failure {
  run = 1,
  input = 2,
  does_not_fit = 3,
  machine = 4,
  stopped = 75,
};

// One message for the user: what is wrong, the numbers, and what to do.
class Error : public std::runtime_error {
 public:
  Error(Failure failure, const std::string& message)
      : std::runtime_error(message), failure_(failure) {}

  Failure failure() const { return failure_; }

 private:
  Failure failure_;
};

}  // namespace longtune
