#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace longtune::logs {

// What is known of the job that failed.
struct Settings {
  std::string model;
  std::optional<int64_t> batch;  // on one device
  std::optional<int64_t> eval_batch;
  std::optional<int64_t> length;
  std::optional<int64_t> devices;
  bool devices_are_a_minimum = false;  // taken from the cards or ranks that happen to show
  // As the user's trainer spells them.
  std::string_view batch_option = "per_device_train_batch_size";
  std::string_view length_option = "max_length";

  bool lora = false;
  bool quantized = false;
  bool offloads = false;
  bool deepspeed = false;
  bool fsdp = false;
  std::optional<int64_t> zero_stage;
  bool prepares_data = false;  // when the log ends
};

// From command lines, printed lists of arguments, dumps of settings, and the paths of frames.
Settings read_settings(std::string_view text);

}  // namespace longtune::logs
