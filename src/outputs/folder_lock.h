#pragma once

#include <optional>
#include <string>

#include "core/file.h"

namespace longtune {

// This file is locked while a run uses the folder. A run that does not finish leaves it behind.
inline constexpr std::string_view lock_file = ".longtune-lock";

// Keeps other runs out of a folder. The lock file holds this run's random mark, so the run
// recognizes its folder even after the user has moved it to another disk and left a link.
class FolderLock {
 public:
  FolderLock();

  // Creates the folder if it is missing. Returns false if another run has locked it.
  bool take(const Path& folder);
  // Whether the folder is still where it was taken.
  bool is_in_place() const { return file_ && file_->has_its_name(); }
  // Whether this is the folder that was taken, or a copy of it.
  bool is_ours(const Path& folder) const;

 private:
  std::string mark_;
  std::optional<File> file_;
};

}  // namespace longtune
