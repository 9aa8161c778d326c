#include "run/checkpoint_folders.h"

#include <fmt/format.h>
#include <charconv>

#include "train/checkpoint.h"

namespace longtune {
namespace {

constexpr std::string_view checkpoint_prefix = "checkpoint-";

}  // namespace

Path checkpoint_of(const Path& folder, int64_t step) {
  return folder / fmt::format("{}{}", checkpoint_prefix, step);
}

std::optional<int64_t> step_of(const Path& checkpoint) {
  const std::string name = checkpoint.filename().string();
  if (!name.starts_with(checkpoint_prefix)) return {};
  int64_t step = 0;
  const char* end = name.data() + name.size();
  const auto [rest, error] = std::from_chars(name.data() + checkpoint_prefix.size(), end, step);
  return error == std::errc{} && rest == end ? std::optional{step} : std::nullopt;
}

std::vector<std::pair<int64_t, Path>> checkpoints_in(const Path& folder) {
  std::vector<std::pair<int64_t, Path>> found;
  if (!exists(folder)) return found;
  for (const Path& entry : std::filesystem::directory_iterator{folder}) {
    const auto step = step_of(entry);
    if (step && exists(entry / checkpoint_file)) found.emplace_back(*step, entry);
  }
  std::sort(found.begin(), found.end());
  return found;
}

void discard(const Path& checkpoint) {
  const Path doomed = draft_of(checkpoint.string() + "-old");
  std::filesystem::remove_all(doomed);
  std::filesystem::rename(checkpoint, doomed);
  std::filesystem::remove_all(doomed);
}

}  // namespace longtune
