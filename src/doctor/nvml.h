#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace longtune {

// A card or a MIG instance, as NVML describes it. What it would not tell is empty or 0.
struct Gpu {
  struct Holder {
    int64_t process = 0;
    std::string name;
    int64_t bytes = 0;
  };
  enum class Mode { shared, exclusive, prohibited };

  int64_t index = 0;    // as nvidia-smi numbers the cards
  std::string failure;  // why it cannot be opened
  std::string name;
  std::string uuid;
  std::string bus;
  int capability = 0;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  int64_t used_bytes = 0;  // by processes, listed or not
  std::vector<Holder> holders;
  Mode mode = Mode::shared;
  bool has_mig = false;
  bool is_instance = false;
  std::vector<int64_t> lacks_peers;  // the cards whose memory it cannot read

  std::string label() const;
};

// All that NVIDIA's management library says. Asking changes nothing, and opens no CUDA context.
struct Survey {
  enum class Driver { absent, mismatched, failing, running };

  Driver driver = Driver::absent;
  std::string failure;
  std::string release;    // of the driver, such as 580.65.06
  std::vector<Gpu> gpus;  // each card, and after it its instances
};

Survey survey_gpus();

// Whether a driver's release is before another.
bool is_older(const std::string& release, const std::string& other);

}  // namespace longtune
