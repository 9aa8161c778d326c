#include "run/output_folder.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "format/adapter.h"
#include "format/extras.h"
#include "format/tokenizer_files.h"
#include "run/checkpoint_folders.h"
#include "run/option_value.h"
#include "train/checkpoint.h"

namespace longtune {
namespace {

namespace fs = std::filesystem;

// Locked while a run has the folder, and left behind by one that did not finish.
constexpr std::string_view lock_file = ".longtune-lock";

bool holds_weights(const Path& path) {
  const std::string name = path.filename().string();
  return name == model_file || name == adapter_file ||
         (name.starts_with("model-") && name.ends_with(".safetensors"));
}

bool same_place(const Path& a, const Path& b) {
  std::error_code missing;
  return equivalent(a, b, missing);
}

// A network file system may remember that a name was missing, until the folder above it is read.
bool appears(const Path& path) {
  std::error_code missing;
  for (const Path& folder : {path.parent_path().parent_path(), path.parent_path()}) {
    const fs::directory_iterator read{folder.empty() ? "." : folder, missing};
  }
  return exists(path, missing);
}

}  // namespace

Json read_log(const Path& folder) {
  Json log = Json::array();
  std::ifstream metrics{folder / metrics_file};
  for (std::string text; std::getline(metrics, text);) {
    Json line = Json::parse(text, nullptr, false);
    if (line.is_object() && line.contains("step")) log.push_back(std::move(line));
  }
  return log;
}

// Left beside a new result, any of these would make loaders read the old one.
bool belongs_to_a_result(const Path& path) {
  const std::array names{
      model_index_file, config_file, generation_config_file, adapter_config_file, extras_file,
      llm2vec_file,     run_file};
  return holds_weights(path) || is_tokenizer_file(path) ||
         std::count(names.begin(), names.end(), path.filename().string()) > 0;
}

OutputFolder::OutputFolder(const Options& options, const std::vector<Path>& inputs, Team team,
                           std::string_view progress_file)
    : team_(team),
      path_(options.text("output_dir")),
      progress_file_(progress_file),
      overwrites_(options.flag("overwrite_output_dir")),
      is_automatic_(options.text("resume_from_checkpoint") == "auto"),
      may_start_again_(is_automatic_ && exists(path_ / lock_file)),
      checkpoint_limit_(options.optional_integer("save_total_limit")) {
  if (const Path nearest = nearest_existing(path_); !is_directory(nearest)) {
    refuse("--output_dir {}: {} is a file. Name a folder.", path_.string(), nearest.string());
  }
  const std::string asked = options.text("resume_from_checkpoint");
  checkpoints_at_first_ = checkpoints_in(path_);
  resumed_ = find_resumed(asked);
  resumes_progress_ = !resumed_ && has_progress() && (asked == "auto" || as_flag(asked) == true);
  for (const Path& input : inputs) {
    const bool is_own_checkpoint = step_of(canonical(input)) && same_place(input / "..", path_);
    if (same_place(input, path_) || is_own_checkpoint) {
      refuse("--output_dir {} holds the model or adapter that is read. Name another folder.",
             path_.string());
    }
  }
  refuse_if_taken();
}

void OutputFolder::verify_checkpoint(Front& front) {
  if (!resumed_) return;
  std::vector<Path> candidates{*resumed_};  // the newest first
  const Path folder = absolute(*resumed_ / "..").lexically_normal();
  for (const auto& [step, older] : checkpoints_in(folder)) {
    if (step < step_of(canonical(*resumed_))) candidates.insert(candidates.begin() + 1, older);
  }
  const std::string damage = team_.leads() ? damage_in(*resumed_) : "";
  if (!team_.any(!damage.empty())) return;
  size_t whole = 1;
  while (team_.leads() && whole < candidates.size() && !damage_in(candidates[whole]).empty())
    ++whole;
  whole = team_.share(whole).front();
  const std::string message = fmt::format("{} is damaged: {}.", resumed_->string(), damage);
  if (is_automatic_ && whole < candidates.size()) {
    if (team_.leads()) front.warn(message + " The one before it is taken.");
    resumed_ = candidates[whole];
    return;
  }
  team_.lead([&] {
    if (whole == candidates.size()) refuse("{} No whole checkpoint comes before it.", message);
    refuse("{} The one before it is whole: --resume_from_checkpoint {}", message,
           shell_word(candidates[whole].string()));
  });
}

bool OutputFolder::resumes_here() const {
  return resumes_progress_ || (resumed_ && same_place(*resumed_ / "..", path_));
}

int64_t OutputFolder::bytes_to_be_freed() const {
  int64_t bytes = 0;
  if (resumes_here() && !checkpoint_limit_) return bytes;
  for (const auto& checkpoint : checkpoints_in(path_)) {
    for (const auto& file : fs::directory_iterator{checkpoint.second}) {
      if (file.is_regular_file()) bytes += static_cast<int64_t>(file.file_size());
    }
  }
  return bytes;
}

void OutputFolder::refuse_if_taken() const {
  if (overwrites_ || resumes_here()) return;
  for (const Path& entry : entries()) {
    // With auto, other files do no harm, such as the log of a job that is tried again.
    const bool would_be_replaced = belongs_to_a_result(entry) || entry.filename() == metrics_file;
    const bool is_finished_work = step_of(entry) || (would_be_replaced && !may_start_again_);
    if (entry.filename() == lock_file || (is_automatic_ && !is_finished_work)) continue;
    refuse("--output_dir {} is not empty. Name another folder, or add --overwrite_output_dir{}.",
           path_.string(),
           checkpoints_in(path_).empty() && !has_progress() ? ""
                                                            : " or --resume_from_checkpoint true");
  }
}

std::optional<Path> OutputFolder::find_resumed(const std::string& asked) const {
  const std::optional<bool> newest = asked.empty() ? false : as_flag(asked);
  if (newest == false) return {};
  if (!newest && asked != "auto") {
    if (!exists(Path{asked} / checkpoint_file)) {
      refuse("--resume_from_checkpoint {} is not a checkpoint of longtune's: it has no {}.", asked,
             checkpoint_file);
    }
    return asked;
  }
  const auto found = checkpoints_in(path_);
  if (!found.empty()) return found.back().second;
  if (asked == "auto" || has_progress()) return {};
  refuse("--resume_from_checkpoint: {} has no checkpoint. With auto, the run starts afresh.",
         path_.string());
}

std::vector<Path> OutputFolder::entries() const {
  if (!exists(path_)) return {};
  return {fs::directory_iterator{path_}, {}};
}

void OutputFolder::claim(int64_t step) {
  team_.lead([&] {
    fs::create_directories(path_);
    if (!lock_.emplace(path_ / lock_file, File::Mode::append).try_lock()) {
      refuse("Another run is using --output_dir {}. Name another folder.", path_.string());
    }
    if (checkpoints_in(path_) != checkpoints_at_first_)
      refuse("Another run has saved in --output_dir {} since this one began. Run it again.",
             path_.string());
    refuse_if_taken();  // Tokenizing and downloading may have taken a long time.
    keep_history_until(resumes_here() ? step : 0);
    if (has_progress() && !resumes_here()) fs::remove(path_ / progress_file_);
  });
  if (!appears(path_ / lock_file)) {
    refuse("Rank {} does not see rank 0's --output_dir {}. Name a folder that all hosts share.",
           team_.rank().index, path_.string());
  }
}

std::string OutputFolder::what_is_kept() const {
  const auto all = checkpoints_in(path_);
  return all.empty() ? ""
                     : fmt::format(" {} is kept. {}", all.back().second.string(), how_to_go_on);
}

void OutputFolder::fill_draft(const Path& draft,
                              const std::function<void(const Path&)>& write) const {
  // The first failure is the one to report. Other ranks may still be writing, so theirs is left
  // for the next run to remove.
  const auto give_up = [&](const Error& error) {
    std::error_code ignored;
    if (team_.rank().count == 1) fs::remove_all(draft, ignored);
    return Error{error.failure(),
                 error.what() + (error.failure() == Failure::machine ? what_is_kept() : "")};
  };
  try {
    team_.lead([&] {
      fs::remove_all(draft);
      fs::create_directories(draft);
    });
    appears(draft);
    write(draft);
  } catch (const BrokenLink&) {
    throw;
  } catch (const Error& error) {
    throw give_up(error);
  } catch (const fs::filesystem_error& error) {
    throw give_up(as_error(error));
  }
}

void OutputFolder::keep_history_until(int64_t step) const {
  for (const Path& entry : entries()) {
    if (is_draft(entry)) fs::remove_all(entry);
  }
  for (const auto& [saved_step, checkpoint] : checkpoints_in(path_)) {
    if (saved_step <= step) continue;
    if (!resumes_here()) {
      discard(checkpoint);
      continue;
    }
    // Nobody asked for these to go, but the next resume must not take them for this run's.
    Path aside = checkpoint;
    while (exists(aside)) aside.replace_filename("superseded-" + aside.filename().string());
    fs::rename(checkpoint, aside);
  }
  std::string kept;
  for (const Json& line : read_log(path_)) {
    if (line["step"] <= step) kept += json_text(line) + "\n";
  }
  if (kept.empty()) {
    fs::remove(path_ / metrics_file);
  } else {
    write_text(path_ / metrics_file, kept);
  }
}

void OutputFolder::log(const Json& metrics, Front& front) {
  if (!team_.leads()) return;
  front.report(json_text(metrics));
  try {
    const File file{path_ / metrics_file, File::Mode::append};
    file.append((log_has_failed_ ? "\n" : "") + json_text(metrics) + "\n");
    log_has_failed_ = false;
  } catch (const Error& error) {
    if (!std::exchange(log_has_failed_, true))
      front.warn(fmt::format("{} Training goes on.", error.what()));
  }
}

bool OutputFolder::has_logged(int64_t step, const std::string& key) const {
  const auto is_it = [&](const Json& line) { return line["step"] == step && line.contains(key); };
  return team_.any(team_.leads() && std::ranges::any_of(read_log(path_), is_it));
}

void OutputFolder::save_checkpoint(int64_t step,
                                   const std::function<void(const Path&)>& write) const {
  const Path checkpoint = checkpoint_of(path_, step);
  fill_draft(draft_of(checkpoint), write);
  team_.lead([&] {
    if (exists(checkpoint)) discard(checkpoint);
    publish(checkpoint);
    const auto all = checkpoints_in(path_);
    const int64_t excess = std::ssize(all) - checkpoint_limit_.value_or(std::ssize(all));
    for (int64_t index = 0; index < excess; ++index)
      discard(all[static_cast<size_t>(index)].second);
  });
}

void OutputFolder::save_result(const std::function<void(const Path&)>& write) const {
  const Path draft = draft_of(path_ / "result");
  fill_draft(draft, write);
  team_.lead([&] { replace_result_by(draft); });
}

void OutputFolder::replace_result_by(const Path& draft) const {
  const std::vector<Path> old = entries();
  if (std::any_of(old.begin(), old.end(), holds_weights)) {
    for (const Path& entry : old) {
      if (belongs_to_a_result(entry) && !exists(draft / entry.filename())) fs::remove_all(entry);
    }
  }
  for (const Path& file : std::vector<Path>{fs::directory_iterator{draft}, {}}) {
    if (is_directory(file)) fs::remove_all(path_ / file.filename());
    fs::rename(file, path_ / file.filename());
  }
  fs::remove(draft);
}

void OutputFolder::release() const {
  if (team_.leads()) fs::remove(path_ / lock_file);
}

}  // namespace longtune
