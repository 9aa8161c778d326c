#pragma once

#include <optional>
#include <string>

#include "core/file.h"

namespace longtune {

// Locked while a run has the folder, and left behind by one that did not finish.
inline constexpr std::string_view lock_file = ".longtune-lock";

// Keeps other runs out of a folder. The file holds a mark of this run, by which the run knows its
// folder again after the user has moved it to another disk and left a link.
class FolderLock {
 public:
  FolderLock();

  // Makes the folder if need be. False if another run has it.
  bool take(const Path& folder);
  // Whether the folder is still where it was taken.
  bool is_in_place() const { return file_ && file_->has_its_name(); }
  // The folder that was taken, or a copy of it.
  bool is_ours(const Path& folder) const;

 private:
  std::string mark_;
  std::optional<File> file_;
};

}  // namespace longtune
