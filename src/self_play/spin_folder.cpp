#include "self_play/spin_folder.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "outputs/output_folder.h"

namespace longtune {
namespace {

constexpr std::string_view iteration_prefix = "iteration-";

bool is_an_iteration(const Path& entry) {
  const std::string name = entry.filename().string();
  return name.starts_with(iteration_prefix) &&
         name.find_first_not_of("0123456789", iteration_prefix.size()) == std::string::npos;
}

}  // namespace

Path SpinFolder::folder_of(int64_t iteration) const {
  return path_ / fmt::format("{}{}", iteration_prefix, iteration);
}

void SpinFolder::refuse_inputs_inside(std::vector<Path> model_folders,
                                      const Settings& settings) const {
  std::vector<Path> inputs = std::move(model_folders);
  const DataOrigin& data = settings.data.origin;
  for (const auto& name : {data.name, data.evaluation_name, settings.model.chat_template}) {
    if (name) inputs.emplace_back(*name);
  }
  if (data.mixer) {
    for (const auto& source : data.mixer->items()) inputs.emplace_back(source.key());
  }
  for (const Path& input : inputs) {
    const Path within =
        weakly_canonical(absolute(input)).lexically_relative(weakly_canonical(absolute(path_)));
    if (within.empty() || !is_an_iteration(*within.begin())) continue;
    refuse("--output_dir {} holds {}, which is read. Name another folder.", path_.string(),
           input.string());
  }
}

void SpinFolder::refuse_any_iteration() const {
  if (!exists(path_)) return;
  for (const Path& entry : std::filesystem::directory_iterator{path_}) {
    if (!is_an_iteration(entry)) continue;
    refuse("--output_dir {} holds {}. Name another folder, or add --overwrite_output_dir.",
           path_.string(), entry.filename().string());
  }
}

void SpinFolder::remove_iterations() const {
  for (const Path& entry : std::vector<Path>{std::filesystem::directory_iterator{path_}, {}}) {
    if (is_an_iteration(entry)) remove_all(entry);
  }
}

void SpinFolder::gather_result(const Path& result, int64_t iterations) const {
  for (const Path& file : std::filesystem::directory_iterator{model_of(iterations - 1)}) {
    if (belongs_to_a_result(file) || file.extension() == ".py")
      std::filesystem::copy(file, result / file.filename());
  }
  const File log{result / metrics_file, File::Mode::create};
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    each_logged(model_of(iteration), [&](Json& line) {
      line["iteration"] = iteration;
      log.append(json_text(line) + "\n");
    });
  }
  log.sync();
}

}  // namespace longtune
