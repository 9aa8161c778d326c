#include "session/checkup.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "backend/cuda_driver.h"
#include "core/error.h"
#include "core/text.h"
#include "plan/hardware.h"
#include "plan/machine.h"

namespace longtune {
namespace {

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view{value} == "1";
}

void settle_named_hardware(Options& options) {
  const int64_t devices = named_hardware(options.text("hardware")).device_count.devices;
  if (options.optional_integer("devices").value_or(devices) != devices ||
      options.text("device") == "cpu") {
    refuse("--hardware has {}. Leave --device and --devices out.", counted(devices, "GPU"));
  }
  options.settle("device", "cuda");
  options.settle("devices", devices);
}

// Those of this host, if the user or a launcher has said.
std::optional<int64_t> ranks_asked(const Options& options, Rank rank) {
  const std::optional<int64_t> asked = options.optional_integer("devices");
  if (rank.count == 1) return asked;
  if (asked.value_or(rank.count) == rank.count) return rank.local_count;
  refuse("--devices is {}, but the launcher started {} ranks. Leave the option out.", *asked,
         rank.count);
}

// Where there is CUDA and no NVML, all that is known of its GPUs is their number.
Survey survey_by_cuda() {
  int count = 0;
  cuda::Driver{cuda::driver_library}.device_count(&count);
  return {.driver = Survey::Driver::running, .gpus = std::vector<Gpu>(count)};
}

// Returns whether the run is on GPUs.
bool examine_gpus(Checkup& checkup, const Options& options, Front& front) {
  const bool insists = options.text("device") == "cuda";
  if (!insists && gpus_are_hidden()) return false;
  Survey& survey = checkup.survey = survey_gpus();
  const bool has_cuda = cuda::Driver::has_gpu(cuda::driver_library);
  const cuda::Shown shown = cuda::Driver::shown(cuda::driver_library);
  const bool does_without_nvml =
      survey.driver != Survey::Driver::running && shown.gpus && !shown.gpus->empty();
  if (does_without_nvml || survey.driver == Survey::Driver::absent ||
      (survey.driver == Survey::Driver::running && survey.gpus.empty())) {
    if (!has_cuda) return insists;
    checkup.visibility.gpus = (survey = survey_by_cuda()).gpus;
  } else {
    checkup.visibility = visible_gpus(survey, shown);
  }
  const Rank rank = front.rank();
  // A plan may be for more cards than there are.
  std::optional<int64_t> ranks = ranks_asked(options, rank);
  if (options.call().plans && ranks) ranks = 1;
  checkup.choice = choose_gpus(survey, checkup.visibility,
                               {ranks, options.command() == Command::doctor && !ranks,
                                rank.count == rank.local_count, front.torch_cuda_release()});
  checkup.problems = checkup.choice.problems;
  if (has_cuda || any_blocks(checkup.problems)) return true;
  checkup.problems.push_back(
      {"cuda_library",
       fmt::format("NVML lists {}, but CUDA's {} is missing{}.",
                   counted(std::ssize(checkup.visibility.gpus), "card"), cuda::driver_library,
                   insists ? "" : ", so runs use the CPU"),
       "docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility  # or install the "
       "whole driver",
       insists});
  return insists;
}

// Returns the ranks of this host.
int64_t examine_machine(Checkup& checkup, Options& options, Front& front) {
  const Rank rank = front.rank();
  const bool on_gpus = options.text("device") != "cpu" && examine_gpus(checkup, options, front);
  const GpuChoice& choice = checkup.choice;
  const int64_t usable = on_gpus ? std::max<int64_t>(std::ssize(choice.ordinals), 1) : 1;
  const int64_t here = ranks_asked(options, rank).value_or(usable);
  options.settle("device", on_gpus ? "cuda" : "cpu");
  options.settle("devices", rank.count > 1 ? rank.count : here);
  if (rank.local_index < std::ssize(choice.ordinals))
    options.settle("card", choice.ordinals[rank.local_index]);
  if (options.call().plans) return here;

  checkup.host = HostRoom::here();
  const auto is_set = [&](const char* variable) {
    return is_switched_on(variable) ||
           std::ranges::count(choice.settings, variable,
                              [](const auto& each) { return each.first; }) > 0;
  };
  // Ranks that have started have taken their memory already.
  HostRoom room = checkup.host;
  if (rank.count > 1) room.free_bytes = std::numeric_limits<int64_t>::max();
  const Problems more =
      host_problems(room, {here, !choice.ordinals.empty(), choice.lacks_peer_to_peer,
                           is_set("NCCL_IB_DISABLE"), is_set("NCCL_SHM_DISABLE")});
  checkup.problems.insert(checkup.problems.end(), more.begin(), more.end());
  return here;
}

}  // namespace

void Checkup::set_variables() const {
  for (const auto& [name, value] : choice.settings) setenv(name.c_str(), value.c_str(), 0);
}

Checkup settle_devices(Options& options, Front& front) {
  Checkup checkup;
  int64_t ranks_here = 1;
  if (options.has("hardware")) {
    settle_named_hardware(options);
    ranks_here = options.integer("devices");
  } else if (options.call().is_among(planned | set_of(Command::doctor))) {
    ranks_here = examine_machine(checkup, options, front);
  }
  if (!options.has("threads")) {
    options.settle("threads", std::max<int64_t>(usable_threads() / ranks_here, 1));
  }
  const bool on_gpus = options.text("device") == "cuda";
  if (options.text("dtype") == "auto") {
    options.settle("dtype",
                   name_of(on_gpus || options.flag("bf16") ? DType::bfloat16 : DType::float32));
  }
  if (options.command() != Command::doctor && any_blocks(checkup.problems))
    fail(Failure::machine, "{}{}", blocking_text(checkup.problems),
         options.call().plans ? "\nWith --hardware, a plan does not look at this machine." : "");
  if (on_gpus && options.text("dtype") != name_of(DType::bfloat16)) {
    refuse(
        "--dtype float32 is not supported on a GPU, where flash attention needs bfloat16; trained "
        "weights have float32 masters all the same. Leave the option out, or use --device cpu.");
  }
  return checkup;
}

}  // namespace longtune
