#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "format/json.h"
#include "parallel/team.h"
#include "run/options.h"

namespace longtune {

// --output_dir: which files a run may replace there, and how they appear. All ranks make the same
// calls, and only `write` runs on any but the leader.
class OutputFolder {
 public:
  // Changes nothing. Refuses a folder that is among the `inputs`, or that holds anything and was
  // neither to be overwritten nor resumed.
  OutputFolder(const Options& options, const std::vector<Path>& inputs, Team team);

  const Path& path() const { return path_; }
  const std::optional<Path>& checkpoint_to_resume() const { return resumed_; }

  // Makes the folder and keeps other runs out of it. Of its history, there stays only what led to
  // `step`: that of the resumed checkpoint, or 0.
  void claim(int64_t step);
  void log(const Json& metrics) const;

  // `write` fills a new folder, which becomes checkpoint-STEP only once it is whole.
  void save_checkpoint(int64_t step, const std::function<void(const Path&)>& write) const;
  // The same, but the files then replace the model or adapter in this folder.
  void save_result(const std::function<void(const Path&)>& write) const;

 private:
  // Oldest first.
  std::vector<std::pair<int64_t, Path>> checkpoints() const;
  std::optional<Path> find_resumed(const std::string& asked) const;
  std::vector<Path> entries() const;

  void fill_draft(const Path& draft, const std::function<void(const Path&)>& write) const;
  void replace_result_by(const Path& draft) const;
  bool resumes_here() const;
  void refuse_if_taken() const;
  void keep_history_until(int64_t step) const;

  Team team_;
  Path path_;
  bool overwrites_;
  bool may_start_again_;
  std::optional<File> lock_;
  std::optional<int64_t> checkpoint_limit_;
  std::optional<Path> resumed_;
};

inline constexpr std::string_view run_file = "run.json";

}  // namespace longtune
