#include "doctor/visibility.h"

#include <charconv>
#include <cstdlib>
#include <sstream>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr const char* visible_variable = "CUDA_VISIBLE_DEVICES";

std::string digits_of(const Gpu& gpu) {
  std::string digits = gpu.uuid.substr(gpu.uuid.find('-') + 1);
  std::erase(digits, '-');
  return digits;
}

// By default CUDA numbers the fastest GPU first. Its measure of speed is not published, so this
// uses the compute capability.
std::vector<Gpu> in_cudas_order(const Survey& survey) {
  std::vector<Gpu> cards = survey.gpus;
  std::erase_if(cards, [](const Gpu& gpu) {
    return (gpu.uuid.empty() && !gpu.failure.empty()) || gpu.is_instance;
  });
  std::ranges::stable_sort(cards, {}, &Gpu::bus);
  const char* order = std::getenv("CUDA_DEVICE_ORDER");
  if (order == nullptr || std::string_view{order} != "PCI_BUS_ID")
    std::ranges::stable_sort(cards, std::greater<>{}, &Gpu::capability);
  return cards;
}

// An entry of CUDA_VISIBLE_DEVICES is a device number, or a prefix of exactly one GPU's UUID.
const Gpu* named_by(const std::string& entry, const Survey& survey, const std::vector<Gpu>& cards) {
  size_t ordinal = 0;
  if (std::from_chars(entry.data(), entry.data() + entry.size(), ordinal).ec == std::errc{}) {
    return ordinal < cards.size() ? &cards[ordinal] : nullptr;
  }
  const auto is_it = [&](const Gpu& gpu) {
    return entry.size() > 4 && gpu.uuid.starts_with(entry);
  };
  if (std::ranges::count_if(survey.gpus, is_it) != 1) return nullptr;
  return &*std::ranges::find_if(survey.gpus, is_it);
}

Visibility as_listed(const std::string& list, const Survey& survey) {
  const std::vector<Gpu> cards = in_cudas_order(survey);
  Visibility found{.is_listed = true};
  std::istringstream entries{list};
  for (std::string entry; std::getline(entries >> std::ws, entry, ',') && entry != "-1";) {
    const Gpu* gpu = named_by(entry, survey, cards);
    const bool repeats =
        gpu != nullptr && std::ranges::count(found.gpus, gpu->uuid, &Gpu::uuid) > 0;
    if (gpu != nullptr && !repeats) {
      found.gpus.push_back(*gpu);
      continue;
    }
    found.problems.push_back({"bad_ordinal",
                              fmt::format("{}={} has the entry {}, which {}. CUDA ignores the list "
                                          "from there on, so it shows {} of this host's {}.",
                                          visible_variable, shell_word(list), shell_word(entry),
                                          repeats ? "is a duplicate" : "matches no GPU",
                                          found.gpus.size(), counted(std::ssize(cards), "GPU")),
                              found.gpus.empty() ? fmt::format("unset {}", visible_variable)
                                                 : showing_only(found.gpus)});
    break;
  }
  return found;
}

Problem start_problem(int error) {
  constexpr int system_not_ready = 802;
  constexpr int other_driver = 803;
  constexpr int no_forward_compatibility = 804;
  const std::string message = fmt::format("CUDA does not start: cuInit gives error {}.", error);
  if (error == other_driver || error == no_forward_compatibility) {
    return {"driver_mismatch", message + " The CUDA library does not match the loaded driver.",
            "sudo reboot  # or take cuda-compat out of LD_LIBRARY_PATH"};
  }
  return {"driver_failing", message,
          error == system_not_ready ? "sudo systemctl start nvidia-fabricmanager"
                                    : "sudo modprobe nvidia_uvm  # or reboot"};
}

}  // namespace

Visibility visible_gpus(const Survey& survey, const cuda::Shown& cuda) {
  if (cuda.error != 0 && survey.driver == Survey::Driver::running)
    return {.problems = {start_problem(cuda.error)}};
  const char* list = std::getenv(visible_variable);
  Visibility found = list == nullptr ? Visibility{in_cudas_order(survey)} : as_listed(list, survey);
  if (!cuda.gpus) return found;
  std::vector<Gpu> shown;
  for (const cuda::Shown::Gpu& each : *cuda.gpus) {
    const auto gpu = std::ranges::find(survey.gpus, each.uuid, digits_of);
    shown.push_back(gpu == survey.gpus.end() ? Gpu{.index = std::ssize(shown)} : *gpu);
    // If this process has the GPU open already, exclusive mode cannot lock it out.
    if (each.is_open_here) shown.back().mode = Gpu::Mode::shared;
  }
  // If CUDA shows more GPUs than we expected, it accepted an entry that we could not parse.
  if (shown.size() > found.gpus.size()) found.problems.clear();
  found.gpus = shown;
  return found;
}

bool gpus_are_hidden() {
  const char* list = std::getenv(visible_variable);
  return list != nullptr &&
         (*list == '\0' || *list == '-' || std::string_view{list} == "NoDevFiles");
}

std::string showing_only(const std::vector<Gpu>& gpus) {
  std::vector<std::string> names;
  names.reserve(gpus.size());
  for (const Gpu& gpu : gpus) names.push_back(gpu.uuid);
  return fmt::format("export {}={}", visible_variable,
                     shell_word(fmt::format("{}", fmt::join(names, ","))));
}

}  // namespace longtune
