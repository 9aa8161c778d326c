#include "options/command_text.h"

#include <fmt/format.h>

#include "core/text.h"
#include "options/options.h"
#include "options/settings_json.h"

namespace longtune {

std::string command_to_run(const Settings& settings, DeviceCount device_count, bool has_model) {
  const Options options = current_options(settings);
  const Call call{options.command()};
  std::vector<std::string> words{"longtune", call.name()};
  const int64_t hosts = device_count.devices / device_count.devices_a_host;
  if (hosts > 1) {
    words.insert(words.begin(), {"torchrun", "--nnodes", std::to_string(hosts), "--nproc_per_node",
                                 std::to_string(device_count.devices_a_host), "--rdzv_backend",
                                 "c10d", "--rdzv_endpoint", "FIRST_HOST", "-m"});
  }
  for (const std::string& word : options.words_for(call)) {
    const bool is_config = words.back() == "--model_name_or_path" && !has_model;
    words.push_back(is_config ? "MODEL" : shell_word(word));
  }
  if (call.command != Command::chat && !options.has("dataset_name") &&
      !options.has("dataset_mixer") && !options.has("custom_dataset.file")) {
    words.insert(words.end(), {"--dataset_name", "DATA"});
  }
  if (own_option(call, "output_file") != nullptr && !options.has("output_file"))
    words.insert(words.end(), {"--output_file", "OUT"});
  if (hosts == 1 && options.has("hardware") && !options.given("devices")) {
    words.insert(words.end(), {"--devices", std::to_string(device_count.devices)});
  }
  return fmt::format("{}", fmt::join(words, " "));
}

std::string command_to_plan(const Settings& settings) {
  const Options options = current_options(settings);
  const Call call{options.command(), true};
  std::string command = "longtune " + call.name();
  for (const std::string& word : options.words_for(call)) command += " " + shell_word(word);
  return command;
}

}  // namespace longtune
