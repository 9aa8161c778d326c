#pragma once

#include <span>

#include "core/file.h"

namespace longtune {

// A NumPy file of float32 rows. It grows under a hidden name until it is whole, and a later run
// with the same `key` finds the rows that are there. If it is removed or moved meanwhile, it is put
// back when the run ends or stops.
class VectorFile {
 public:
  // Refuses to replace anything but another NumPy file.
  static void check_place(const Path& path);

  VectorFile(const Path& path, int64_t rows, int64_t width, uint64_t key);
  VectorFile(const VectorFile&) = delete;
  VectorFile& operator=(const VectorFile&) = delete;
  ~VectorFile();

  int64_t rows_written() const;
  void write(int64_t first_row, std::span<const double> values) const;
  void finish();

 private:
  int64_t offset_of_row(int64_t row) const;
  void put_back_draft() const;

  Path path_;  // absolute, since the working directory may go too
  int64_t width_;
  std::string header_;
  File draft_;
  bool is_finished_ = false;
};

}  // namespace longtune
