#pragma once

#include <span>

#include "core/file.h"

namespace longtune {

// A NumPy file of float32 rows. It grows under a hidden name until it is whole, and a later run
// with the same `key` finds the rows that are there.
class VectorFile {
 public:
  // Refuses to replace anything but another NumPy file.
  static void check_place(const Path& path);

  VectorFile(Path path, int64_t rows, int64_t width, uint64_t key);

  int64_t rows_written() const;
  void write(int64_t first_row, std::span<const double> values) const;
  void finish() const;

 private:
  int64_t offset_of_row(int64_t row) const;

  Path path_;
  int64_t width_;
  std::string header_;
  File draft_;
};

}  // namespace longtune
