#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "longtune/error.h"

namespace longtune {

using Path = std::filesystem::path;

// An open file. A failure to read is the input's fault, and a failure to write the machine's.
class File {
 public:
  // For `scratch` the path is a folder. The file has no name, so it goes however the process ends.
  enum class Mode { read, create, append, scratch };

  File(Path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const Path& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, void* data, int64_t bytes) const;
  void write(int64_t offset, const void* data, int64_t bytes) const;
  void append(std::string_view text) const;
  // Takes the room for so many bytes now, so that no later write lacks it.
  void reserve(int64_t bytes) const;
  // Returns once the disk has everything.
  void sync() const;
  // False if another process has the lock. It ends with this object, or with the process.
  bool try_lock() const;

 private:
  [[noreturn]] void fail_with_errno() const;

  Path path_;
  Mode mode_;
  int descriptor_;
};

Error as_error(const std::filesystem::filesystem_error& error);

// The path itself if it exists, or else the nearest folder above it that does.
Path nearest_existing(const Path& path);

// For small files; one over 256 MiB is refused.
std::string read_text(const Path& path);

// Replaces the file at once: a reader sees the old text or the new.
void write_text(const Path& path, std::string_view text);

// Where a file or folder is written before `publish` gives it its name.
Path draft_of(const Path& path);
void publish(const Path& path);
bool is_draft(const Path& path);

}  // namespace longtune
