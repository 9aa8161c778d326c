#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "longtune/error.h"

namespace longtune {

using Path = std::filesystem::path;

// An open file. A failure to read is the input's fault, and a failure to write the machine's.
class File {
 public:
  // For `scratch` the path is a folder. The file has no name, so it cannot be left behind.
  // A `movable_scratch` file begins in the cache, and moves to the temporary folder if the cache is
  // full or cannot be written.
  enum class Mode { read, create, append, scratch, movable_scratch };

  File(Path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const Path& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, void* data, int64_t bytes) const;
  void write(int64_t offset, const void* data, int64_t bytes) const;
  void append(std::string_view text) const;
  void append(const File& other) const;
  // Maps the whole file for reading, for as long as the pointer lives.
  std::shared_ptr<const char> map() const;
  // Allocates this many bytes on the disk now, so that no later write runs out of space.
  void reserve(int64_t bytes) const;
  // Returns once all writes have reached the disk.
  void sync() const;
  // False if another process has the lock. It ends with this object, or with the process.
  bool try_lock() const;
  // False once the file was removed, moved or replaced.
  bool has_its_name() const;

 private:
  void move_to_temporary_folder() const;
  [[noreturn]] void fail_with_errno() const;

  Path path_;
  Mode mode_;
  mutable int descriptor_;
  mutable bool has_moved_ = false;
};

Error as_error(const std::filesystem::filesystem_error& error);

Path folder_named_by(const char* variable, const Path& otherwise);

// $XDG_CACHE_HOME/longtune, or ~/.cache/longtune.
Path cache_folder();
// $TMPDIR, or /tmp.
Path temporary_folder();

// The path itself if it exists, or else the nearest folder above it that does.
Path nearest_existing(const Path& path);

// Whether the name is that of a file directly in a folder, and cannot lead out of it.
bool is_a_plain_name(std::string_view name);
// The same, but the file may be in a subfolder.
bool stays_inside(const Path& relative);

// Recognises a Git LFS pointer, which stands in for a file that was never downloaded.
void refuse_a_pointer(const File& file);

// The bytes of a vector or a span.
template <typename Values>
std::string_view bytes_in(const Values& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(*values.data())};
}

// For small files; one over 128 MiB is refused.
std::string read_text(const Path& path);

// Replaces the file atomically: a reader sees the old text or the new.
void write_text(const Path& path, std::string_view text);

// Where a file or folder is written before `publish` gives it its name.
Path draft_of(const Path& path);
void publish(const Path& path);
bool is_draft(const Path& path);

// Detects accidental damage almost surely, but not forgery. It is the sum of `derive(word, its
// index)` over the 64-bit words, with the last one padded with zeros.
uint64_t checksum_of(const File& file, int64_t offset, int64_t bytes);

}  // namespace longtune
