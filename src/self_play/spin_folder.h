#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "format/json.h"
#include "format/provenance.h"
#include "train/checkpoint.h"

namespace longtune {

struct Settings;

// The --output_dir of self-play. Iteration t keeps its pairs in iteration-t/data, and the run that
// trains on them in iteration-t/model.
class SpinFolder {
 public:
  explicit SpinFolder(Path path) : path_(std::move(path)) {}

  const Path& path() const { return path_; }
  Path folder_of(int64_t iteration) const;
  Path data_of(int64_t iteration) const { return folder_of(iteration) / "data"; }
  Path model_of(int64_t iteration) const { return folder_of(iteration) / "model"; }

  // A fresh start removes all iterations. So it is refused if one of them holds an input, be it one
  // of the model's folders or a file that the settings name.
  void refuse_inputs_inside(std::vector<Path> model_folders, const Settings& settings) const;
  // For a fresh start that nobody asked to overwrite, as with --resume_from_checkpoint auto.
  void refuse_any_iteration() const;
  void remove_iterations() const;

  // Fills `result` with the last iteration's model or adapter, and the logs of all iterations.
  void gather_result(const Path& result, int64_t iterations) const;

 private:
  Path path_;
};

// Marks a folder as a self-play run's, and records what the run started from.
inline constexpr std::string_view spin_file = "spin.json";

struct SpinRecord {
  // A resumed run must share these two. The first release recorded no `model_identity`.
  Json start;
  Provenance model;

  std::string template_date;  // of the first start, if that is known
  int64_t token_rules = todays_token_rules;
  // The first this many iterations have pairs that were made under earlier token rules. They cannot
  // be checked against the data, and stay as they are.
  int64_t kept_iterations = 0;
};

SpinRecord read_spin_record(const Path& folder);
void write_spin_record(const Path& folder, const SpinRecord& record);

// The name of a part in which the two records differ. Empty if there is none.
std::string first_change(const SpinRecord& earlier, const SpinRecord& now);

}  // namespace longtune
