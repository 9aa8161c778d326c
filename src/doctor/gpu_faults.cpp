#include "doctor/gpu_faults.h"

#include <fmt/format.h>

#include "backend/traits.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr int64_t a_contexts_bytes = 256 << 20;  // A CUDA context takes a little more.

// In a container NVML lists no processes, so used memory also counts as a sign of use.
bool is_in_use(const Gpu& gpu) { return !gpu.holders.empty() || gpu.used_bytes > a_contexts_bytes; }

Problem mig_problem(const Gpu& gpu, const Survey& survey) {
  const auto instance = std::ranges::find_if(
      survey.gpus, [&](const Gpu& other) { return other.is_instance && other.index == gpu.index; });
  const std::string whole = fmt::format("sudo nvidia-smi -i {} -mig 0", gpu.index);
  return {"mig",
          fmt::format("{} is partitioned with MIG. A run on one device can use an instance, but "
                      "NCCL cannot connect instances.",
                      gpu.label()),
          instance == survey.gpus.end()
              ? whole
              : fmt::format("{}  # and give --devices 1. To use the whole GPU: {}",
                            showing_only({*instance}), whole)};
}

}  // namespace

std::string waiting_for(const Gpu& gpu) {
  return fmt::format(
      "nvidia-smi -i {}  # Wait for the process that uses this GPU, or ask its owner to end it.",
      gpu.index);
}

std::optional<Problem> fault_of(const Gpu& gpu, const Survey& survey, bool is_alone) {
  const std::string shared = fmt::format("sudo nvidia-smi -i {} -c DEFAULT", gpu.index);
  if (!gpu.failure.empty()) {
    return Problem{"card_unreachable",
                   fmt::format("{} cannot be opened: {}.", gpu.label(), gpu.failure),
                   "ls -l /dev/nvidia*; sudo dmesg | grep Xid  # Either you lack a permission, or "
                   "the GPU has fallen off the bus and needs a reboot."};
  }
  if (gpu.has_mig || (gpu.is_instance && !is_alone)) return mig_problem(gpu, survey);
  if (gpu.capability > 0 && gpu.capability < oldest_capability) {
    return Problem{"card_too_old", too_old_text(gpu.label(), gpu.capability), "--device cpu"};
  }
  if (gpu.mode == Gpu::Mode::prohibited) {
    return Problem{
        "device_busy",
        fmt::format("{} is in prohibited mode: no process may compute on it.", gpu.label()),
        shared};
  }
  const auto lets_others_in = [](const Gpu::Holder& holder) {
    return holder.name.ends_with("mps-server");
  };
  if (gpu.mode == Gpu::Mode::exclusive && is_in_use(gpu) &&
      std::ranges::none_of(gpu.holders, lets_others_in)) {
    return Problem{"device_busy",
                   fmt::format("{} is in exclusive mode, and another process is using it. {}",
                               gpu.label(), holders_text(gpu)),
                   shared + "  # or wait for that process"};
  }
  if (gpu.total_bytes > 0 && is_in_use(gpu) &&
      gpu.free_bytes < std::max(2 * gibibyte, gpu.total_bytes / 10)) {
    return Problem{
        "other_process",
        fmt::format("{} has only {} of {} free. {}", gpu.label(), size_text(gpu.free_bytes),
                    size_text(gpu.total_bytes), holders_text(gpu)),
        waiting_for(gpu)};
  }
  return {};
}

std::optional<Problem> driver_problem(const Survey& survey,
                                      const std::optional<std::string>& torch_cuda) {
  if (survey.driver == Survey::Driver::mismatched) {
    return Problem{"driver_mismatch",
                   fmt::format("The NVIDIA driver that is loaded{} does not match its library, as "
                               "happens after an upgrade.",
                               survey.release.empty() ? "" : " (" + survey.release + ")"),
                   "sudo reboot"};
  }
  if (survey.driver == Survey::Driver::failing) {
    return Problem{
        "driver_failing", fmt::format("The NVIDIA driver does not answer: {}.", survey.failure),
        "nvidia-smi  # If you are in a container, start the container again with --gpus all."};
  }
  if (!torch_cuda) return {};
  const auto install = [](std::string_view build) {
    return fmt::format(
        "scripts/setup  # or install PyTorch's {} build, and then reinstall longtune", build);
  };
  if (torch_cuda->empty())
    return Problem{"torch_without_cuda", "The installed PyTorch is built without CUDA.",
                   install("CUDA")};
  const std::string needed = is_older(*torch_cuda, "13") ? "525" : "580";
  if (!is_older(survey.release, needed)) return {};
  return Problem{
      "driver_too_old",
      fmt::format(
          "The NVIDIA driver is {}, and the installed PyTorch, for CUDA {}, needs {} or later.",
          survey.release, *torch_cuda, needed),
      is_older(survey.release, "525") ? "Install driver 580 or later." : install("CUDA 12")};
}

std::string holders_text(const Gpu& gpu) {
  constexpr size_t most_named = 3;
  std::vector<std::string> parts;
  int64_t rest = gpu.used_bytes;
  for (const Gpu::Holder& holder : gpu.holders) {
    if (parts.size() == most_named) break;
    parts.push_back(fmt::format("Process {}{} holds {}.", holder.process,
                                holder.name.empty() ? "" : " (" + holder.name + ")",
                                holder.bytes > 0 ? size_text(holder.bytes) : "some memory"));
    rest -= holder.bytes;
  }
  if (rest > a_contexts_bytes) {
    parts.push_back(fmt::format("{} hold {}.",
                                gpu.holders.size() > most_named
                                    ? "Other processes"
                                    : "Processes that cannot be seen from here",
                                size_text(rest)));
  }
  return fmt::format("{}", fmt::join(parts, " "));
}

}  // namespace longtune
