#include "format/vector_file.h"

#include <vector>

#include "core/error.h"

namespace longtune {
namespace {

constexpr std::string_view numpy_magic = "\x93NUMPY";

// Version 1.0: the magic, two bytes of version, two of length, and a padded Python literal.
std::string numpy_header(int64_t rows, int64_t width) {
  constexpr size_t text_bytes = 118;
  const std::string text =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", rows, width);
  return std::string{numpy_magic} + std::string{1, 0, text_bytes, 0} +
         fmt::format("{:<{}}\n", text, text_bytes - 1);
}

}  // namespace

void VectorFile::check_place(const Path& path) {
  if (!exists(path)) return;
  if (is_regular_file(path)) {
    const File file{path, File::Mode::read};
    std::string start(std::min<size_t>(numpy_magic.size(), file.size()), '\0');
    file.read(0, start.data(), std::ssize(start));
    if (numpy_magic.starts_with(start)) return;
  }
  refuse("--output_file {} is there already, and is no NumPy file. Name another.", path.string());
}

VectorFile::VectorFile(const Path& path, int64_t rows, int64_t width, uint64_t key)
    : path_(absolute(path)),
      width_(width),
      header_(numpy_header(rows, width)),
      draft_(draft_of(fmt::format("{}-{:016x}", path_.string(), key)), File::Mode::append) {
  if (!draft_.try_lock()) refuse("Another run is writing {}. Name another file.", path.string());
  draft_.write(0, header_.data(), std::ssize(header_));
}

VectorFile::~VectorFile() {
  try {
    if (!is_finished_) put_back_draft();
  } catch (const std::exception&) {  // The failure that ends the run is the one to report.
  }
}

int64_t VectorFile::offset_of_row(int64_t row) const {
  return std::ssize(header_) + row * width_ * int64_t{sizeof(float)};
}

int64_t VectorFile::rows_written() const {
  return (draft_.size() - offset_of_row(0)) / (offset_of_row(1) - offset_of_row(0));
}

void VectorFile::write(int64_t first_row, std::span<const double> values) const {
  const std::vector<float> rounded{values.begin(), values.end()};
  draft_.write(offset_of_row(first_row), rounded.data(),
               std::ssize(rounded) * int64_t{sizeof(float)});
  draft_.sync();
}

void VectorFile::finish() {
  put_back_draft();
  std::filesystem::rename(draft_.path(), path_);
  is_finished_ = true;
}

// An open file can be read even when it has no name any more.
void VectorFile::put_back_draft() const {
  if (draft_.has_its_name()) return;
  create_directories(path_.parent_path());
  File{draft_of(draft_.path()), File::Mode::create}.append(draft_);
  publish(draft_.path());
}

}  // namespace longtune
