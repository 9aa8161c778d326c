#include "outputs/folder_lock.h"

#include <fmt/format.h>

#include <fstream>
#include <random>

namespace longtune {

FolderLock::FolderLock() : mark_(fmt::format("{:08x}", std::random_device{}())) {}

bool FolderLock::take(const Path& folder) {
  create_directories(folder);
  const File& file = file_.emplace(folder / lock_file, File::Mode::append);
  if (!file.try_lock()) {
    file_.reset();
    return false;
  }
  file.write(0, mark_.data(), std::ssize(mark_));
  file.sync();
  return true;
}

bool FolderLock::is_ours(const Path& folder) const {
  if (file_ && file_->path() == folder / lock_file && is_in_place()) return true;
  std::string found;
  std::ifstream{folder / lock_file} >> found;
  return found == mark_;
}

}  // namespace longtune
