#include "doctor/gpu_choice.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "batch/order.h"
#include "core/text.h"
#include "doctor/gpu_faults.h"
#include "plan/machine.h"

namespace longtune {
namespace {

// Leaves out the memory that this job holds itself. An earlier run in this process still has its
// CUDA context, and so may the other ranks of the same launcher.
Gpu without_our_own(Gpu gpu, bool on_ranks) {
  std::erase_if(gpu.holders, [&](const Gpu::Holder& holder) {
    const bool ours =
        holder.process == getpid() || (on_ranks && std::getenv("LOCAL_RANK") != nullptr &&
                                       parent_of(holder.process) == getppid());
    if (ours) gpu.used_bytes -= holder.bytes;
    return ours;
  });
  return gpu;
}

std::optional<Problem> mixture_in(const std::vector<Gpu>& gpus, bool is_listed) {
  std::map<std::string, std::vector<Gpu>> kinds;
  for (const Gpu& gpu : gpus) kinds[gpu.name].push_back(gpu);
  kinds.erase("");
  if (kinds.size() < 2) return {};
  std::vector<std::string> counts;
  counts.reserve(kinds.size());
  for (const auto& [name, some] : kinds)
    counts.push_back(
        fmt::format("{} x {} ({})", some.size(), name, size_text(some[0].total_bytes)));
  const auto most = std::ranges::max_element(kinds, {}, [](const auto& kind) {
    return std::ssize(kind.second) * kind.second[0].total_bytes;
  });
  return Problem{
      "mixed_cards",
      fmt::format("The GPUs are of different models: {}. Each would be limited to the smallest "
                  "one's memory and the slowest one's speed.",
                  fmt::join(counts, ", ")),
      showing_only(most->second) +
          (is_listed ? "" : "  # or list all of them in this variable, to mix them anyway"),
      !is_listed};
}

// Old drivers wrongly report peer-to-peer access for GeForce RTX 40 GPUs, and NCCL then hangs.
bool have_no_peers(const std::vector<Gpu>& gpus) {
  const auto is_isolated = [&](const Gpu& gpu) {
    const auto lacks = [&](const Gpu& other) {
      return std::ranges::count(gpu.lacks_peers, other.index) > 0;
    };
    return gpu.name.find("GeForce RTX 40") != std::string::npos ||
           std::ranges::count_if(gpus, lacks) == std::ssize(gpus) - 1;
  };
  return gpus.size() > 1 && std::ranges::all_of(gpus, is_isolated);
}

void do_without_peers(GpuChoice& choice, const Survey& survey, bool on_one_host) {
  choice.lacks_peer_to_peer = true;
  std::vector<std::string> set;
  for (const std::string name : {"NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"}) {
    if (std::getenv(name.c_str()) != nullptr || (name == "NCCL_IB_DISABLE" && !on_one_host))
      continue;
    choice.settings.emplace_back(name, "1");
    set.push_back(name + "=1");
  }
  const std::string lack =
      fmt::format("The {} GPUs have no peer-to-peer access", choice.ordinals.size());
  const char* own = std::getenv("NCCL_P2P_DISABLE");
  if (own != nullptr && std::string_view{own} != "1" && is_older(survey.release, "550.40.07")) {
    choice.problems.push_back(
        {"nccl_p2p",
         fmt::format(
             "{}, and with driver {} NCCL can hang unless NCCL_P2P_DISABLE is 1. It is set to {}.",
             lack, survey.release, shell_word(own)),
         "export NCCL_P2P_DISABLE=1"});
  } else if (!set.empty()) {
    choice.problems.push_back(
        {"nccl_p2p", fmt::format("{}, so they exchange data through CPU RAM.", lack),
         fmt::format("export {}  # longtune sets this by itself for its own runs",
                     fmt::join(set, " ")),
         false});
  }
}

// Picks a usable GPU for each rank, and prefers idle GPUs.
std::vector<Gpu> take_usable(GpuChoice& choice, Problems& faults, const Survey& survey,
                             std::vector<Gpu> gpus, std::optional<int64_t> ranks) {
  if (!ranks && std::ranges::all_of(gpus, &Gpu::is_instance)) ranks = 1;
  const bool is_alone = ranks.value_or(std::ssize(gpus)) == 1;
  for (Gpu& gpu : gpus) gpu = without_our_own(gpu, !is_alone);
  const auto is_idle = [&](int64_t ordinal) { return gpus[ordinal].used_bytes < gibibyte; };
  std::vector<int64_t> ordinals = in_order(std::ssize(gpus));
  std::stable_partition(ordinals.begin(), ordinals.end(), is_idle);
  std::vector<Gpu> taken;
  for (const int64_t ordinal : ordinals) {
    if (ranks == std::ssize(taken)) break;
    const Gpu& gpu = gpus[ordinal];
    if (const auto fault = fault_of(gpu, survey, is_alone)) {
      faults.push_back(*fault);
      continue;
    }
    taken.push_back(gpu);
    choice.ordinals.push_back(ordinal);
    if (is_idle(ordinal)) continue;
    choice.problems.push_back(
        {"other_process",
         fmt::format("{} has {} free, and longtune plans for that amount. {}", gpu.label(),
                     size_text(gpu.free_bytes), holders_text(gpu)),
         waiting_for(gpu), false});
  }
  std::ranges::sort(choice.ordinals);  // Ranks then agree even if a GPU's load changes meanwhile.
  return taken;
}

Problem too_few(int64_t ranks, const std::vector<Gpu>& usable, const Visibility& visibility) {
  return {"bad_ordinal",
          fmt::format("{} need a GPU each, but CUDA shows {}, of which {} can be used.",
                      counted(ranks, "rank"), visibility.gpus.size(), usable.size()),
          fmt::format("--devices {0}  # under torchrun, --nproc_per_node {0}", usable.size())};
}

}  // namespace

GpuChoice choose_gpus(const Survey& survey, const Visibility& visibility, const GpuWish& wish) {
  GpuChoice choice;
  if (const auto problem = driver_problem(survey, wish.torch_cuda))
    choice.problems.push_back(*problem);
  if (survey.driver != Survey::Driver::running) return choice;

  Problems faults = visibility.problems;
  for (const Gpu& gpu : survey.gpus) {
    const bool may_be_meant = !visibility.is_listed || !visibility.problems.empty();
    if (gpu.uuid.empty() && !gpu.failure.empty() && may_be_meant)
      faults.push_back(*fault_of(gpu, survey, false));
  }
  const std::vector<Gpu> taken = take_usable(choice, faults, survey, visibility.gpus, wish.ranks);
  const bool enough = std::ssize(taken) >= wish.ranks.value_or(1);
  for (Problem& fault : faults) {
    const bool only_for_a_display = enough && fault.cause == "card_too_old";
    fault.blocks = !enough || (wish.is_strict && !only_for_a_display);
    if (enough) fault.message += " longtune will not use it.";
    if (only_for_a_display) fault.fix = showing_only(taken);
    choice.problems.push_back(fault);
  }
  if (!enough && !taken.empty()) choice.problems.push_back(too_few(*wish.ranks, taken, visibility));
  if (taken.empty() && !any_blocks(choice.problems)) {
    choice.problems.push_back(
        {"bad_ordinal", "CUDA shows no GPU.", "unset CUDA_VISIBLE_DEVICES  # or use --device cpu"});
  }
  if (const auto mixture = mixture_in(taken, visibility.is_listed))
    choice.problems.push_back(*mixture);
  if (have_no_peers(taken)) do_without_peers(choice, survey, wish.on_one_host);
  return choice;
}

}  // namespace longtune
