#pragma once

#include <vector>

#include "core/file.h"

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

}  // namespace longtune
