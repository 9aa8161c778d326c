#include "session/rank_context.h"

#include <nlohmann/json.hpp>

#include "plan/machine.h"

namespace longtune {

const Hardware& RankContext::hardware(const Options& options) {
  if (backend_) return hardware_;
  backend_ = open_backend(options, front_);
  Hardware own = this_hardware(options, *backend_, network_);
  const auto limit = [&](int64_t& bytes, std::string_view option) {
    bytes = std::min(bytes, options.optional_integer(option).value_or(bytes));
  };
  limit(own.device_bytes, "device_memory");
  limit(own.host_bytes, "host_memory");
  hardware_ = common_to(collectives(), own);
  return hardware_;
}

std::unique_ptr<Device> RankContext::take_memory(const Options& options, const Plan& plan) {
  const Needs& needs = plan.chosen.needs;
  const Path folder = offload_folder(options);
  backend_->reserve_temporaries(needs.reserve.temporaries);
  if (needs.disk.needed > 0) std::filesystem::create_directories(folder);
  if (needs.disk.needed > 0 && network_.rank().local_index == 0 && is_in_memory(folder)) {
    front_.warn(
        fmt::format("{} is held in memory, so offloading there frees none. Give --offload_dir a "
                    "folder on a disk.",
                    folder.string()));
  }
  return std::make_unique<Device>(*backend_, needs.footprint.bytes(), network_, folder);
}

Json RankContext::measured(const Device& device) const {
  const ArenaBytes arenas = device.peak().bytes();
  Json ranks = Json::array();
  for (const auto& peaks :
       collectives().share(std::array{arenas.device, arenas.host, peak_resident_bytes()})) {
    ranks.push_back({{"arena_peak_bytes", peaks[0]},
                     {"host_arena_peak_bytes", peaks[1]},
                     {"process_peak_bytes", peaks[2]}});
  }
  return ranks;
}

}  // namespace longtune
