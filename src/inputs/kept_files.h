#pragma once

#include <map>

#include "core/file.h"

namespace longtune {

// Small files that are saved with a result. They are held in memory from the start, since their
// folder may be moved, emptied or overwritten while a run trains.
class KeptFiles {
 public:
  // Reads those of the folder's files and subfolders that `wanted` chooses.
  void keep(const Path& folder, bool (*wanted)(const Path&));
  // The copies are plain writable files, even where the originals are links into the hub's cache.
  void write(const Path& folder) const;

 private:
  std::map<Path, std::string> texts_;  // by their paths within the folder
};

}  // namespace longtune
