#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "format/json.h"
#include "longtune/run.h"
#include "parallel/team.h"
#include "run/options.h"

namespace longtune {

// --output_dir: which files a run may replace there, and how they appear. All ranks make the same
// calls, and only `write` runs on any but the leader.
class OutputFolder {
 public:
  // Changes nothing. Refuses a folder that is among the `inputs`, or that holds anything and was
  // neither to be overwritten nor resumed. A run may also be resumed from its `progress_file`,
  // which holds work other than steps.
  OutputFolder(const Options& options, const std::vector<Path>& inputs, Team team,
               std::string_view progress_file = "");

  const Path& path() const { return path_; }
  const std::optional<Path>& checkpoint_to_resume() const { return resumed_; }
  // Refuses it if it is damaged, and names the one before. With `auto`, that one takes its place.
  void verify_checkpoint(Front& front);

  bool has_progress() const { return !progress_file_.empty() && exists(path_ / progress_file_); }
  bool resumes_here() const;
  // Of the checkpoints that are here now, and that this run will remove.
  int64_t bytes_to_be_freed() const;

  // Makes the folder and keeps other runs out of it. Of its history, there stays only what led to
  // `step`: that of the resumed checkpoint, or 0.
  void claim(int64_t step);
  // A log that cannot be written gets one warning.
  void log(const Json& metrics, Front& front);
  bool has_logged(int64_t step, const std::string& key) const;

  // `write` fills a new folder, which becomes checkpoint-STEP only once it is whole.
  void save_checkpoint(int64_t step, const std::function<void(const Path&)>& write) const;
  // The same, but the files then replace the model or adapter in this folder.
  void save_result(const std::function<void(const Path&)>& write) const;
  // Once all is written. A folder that was never released is that of a dead run.
  void release() const;

 private:
  std::optional<Path> find_resumed(const std::string& asked) const;
  std::vector<Path> entries() const;
  std::string what_is_kept() const;
  void fill_draft(const Path& draft, const std::function<void(const Path&)>& write) const;
  void replace_result_by(const Path& draft) const;
  void refuse_if_taken() const;
  void keep_history_until(int64_t step) const;

  Team team_;
  Path path_;
  std::string_view progress_file_;
  bool resumes_progress_ = false;
  bool overwrites_;
  bool is_automatic_;
  bool log_has_failed_ = false;
  bool may_start_again_;
  std::optional<File> lock_;
  std::optional<int64_t> checkpoint_limit_;
  std::optional<Path> resumed_;
  std::vector<std::pair<int64_t, Path>> checkpoints_at_first_;
};

inline constexpr std::string_view run_file = "run.json";
inline constexpr std::string_view metrics_file = "metrics.jsonl";
inline constexpr std::string_view how_to_go_on =
    "To go on, run the same command with --resume_from_checkpoint true.";

// The whole lines of a folder's metrics.jsonl.
Json read_log(const Path& folder);

// Whether the file is part of a saved model or adapter.
bool belongs_to_a_result(const Path& path);

}  // namespace longtune
