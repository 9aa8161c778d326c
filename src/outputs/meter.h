#pragma once

#include <chrono>
#include <string>

#include "front/services.h"

namespace longtune {

double seconds_since(std::chrono::steady_clock::time_point start);

// Reports how far a pass over some rows has come: as progress, and once a minute as a line of text.
class Meter {
 public:
  // `what` says what is done to the rows, such as "Answered".
  Meter(Reporter& reporter, std::string what, int64_t done, int64_t all)
      : reporter_(reporter), what_(std::move(what)), first_(done), all_(all) {}

  // `tokens` are counted from when the meter was created.
  void show(int64_t done, int64_t tokens);

 private:
  Reporter& reporter_;
  std::string what_;
  int64_t first_;
  int64_t all_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  double said_at_ = 0;
};

}  // namespace longtune
