#include "inputs/kept_files.h"

namespace longtune {

void KeptFiles::keep(const Path& folder, bool (*wanted)(const Path&)) {
  const auto keep_file = [&](const Path& file) {
    if (is_regular_file(file)) texts_[file.lexically_relative(folder)] = read_text(file);
  };
  for (const Path& entry : std::filesystem::directory_iterator{folder}) {
    if (!wanted(entry)) continue;
    keep_file(entry);
    if (!is_directory(entry)) continue;
    for (const Path& file : std::filesystem::directory_iterator{entry}) keep_file(file);
  }
}

void KeptFiles::write(const Path& folder) const {
  for (const auto& [path, text] : texts_) {
    if (path.has_parent_path()) create_directory(folder / path.parent_path());
    write_text(folder / path, text);
  }
}

}  // namespace longtune
