#include "front/services.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/json.h"

namespace longtune {

bool ModelAddress::is_local() const {
  std::error_code unreachable;
  return std::filesystem::exists(name, unreachable);
}

Path ModelAddress::folder_in(const Path& repository) const {
  if (subfolder.empty()) return repository;
  if (!is_directory(repository / subfolder))
    refuse("{} has no --subfolder {}.", repository.string(), shown(subfolder));
  return repository / subfolder;
}

}  // namespace longtune
