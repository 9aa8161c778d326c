#pragma once

#include <map>

#include "core/file.h"

namespace longtune {

// Small files that are saved with a result. They are held in memory from the start, since their
// folder may be moved, emptied or overwritten while a run trains.
class KeptFiles {
 public:
  // Of the folder's files and folders, those that `wanted` chooses.
  void keep(const Path& folder, bool (*wanted)(const Path&));
  // The copies are writable, and no links, unlike the hub's.
  void write(const Path& folder) const;

 private:
  std::map<Path, std::string> texts_;  // by their paths within the folder
};

}  // namespace longtune
