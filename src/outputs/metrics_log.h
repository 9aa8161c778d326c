#pragma once

#include <functional>
#include <optional>
#include <string>

#include "format/json.h"

namespace longtune {

inline constexpr std::string_view metrics_file = "metrics.jsonl";

// Visits each complete line of a folder's metrics.jsonl.
void each_logged(const Path& folder, const std::function<void(Json&)>& visit);

// A run's own copy of metrics.jsonl, from which lines are restored that could not be written or
// were deleted. The copy is in a temporary file, so the process's memory does not grow with it.
class MetricsLog {
 public:
  // Begins with the folder's lines up to `step`, and removes the later ones there.
  void take_over(const Path& folder, int64_t step);
  void add(const Json& line);
  // Brings the folder's file up to date.
  void write_to(const Path& folder);
  // The lines that came through `add`.
  Json added() const;

 private:
  int64_t size() const { return stored_bytes_ + std::ssize(unstored_); }
  std::string piece_at(int64_t offset) const;
  void write_from(int64_t offset, const File& to) const;

  std::optional<File> stored_;
  int64_t stored_bytes_ = 0;
  std::string unstored_;  // the rest of the log, which is not in the temporary file
  int64_t bytes_taken_over_ = 0;
  int64_t bytes_written_ = 0;  // to the folder's file
};

}  // namespace longtune
