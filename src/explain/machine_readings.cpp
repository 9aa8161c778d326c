#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "explain/readings.h"

// Weighs the evidence that the machine caused the failure, and not the size of the job.
namespace longtune::logs {
namespace {

// For a cause whose evidence is the error message itself.
Reading quoted(const Case& failure, Symptom symptom, int weight, std::string_view meaning) {
  if (failure.event.symptom != symptom) return {};
  return {weight, {fmt::format("The log says \"{}\": {}.", failure.event.phrase, meaning)}};
}

Reading strongest(std::initializer_list<Reading> readings) {
  return *std::ranges::max_element(readings, {}, &Reading::strength);
}

}  // namespace

Reading read_other_process(const Case& failure) {
  const MemoryMessage& memory = failure.event.memory;
  if (failure.event.symptom == Symptom::driver_full) {
    if (site_of(failure) == Site::startup) {
      return {likely,
              {where(failure, "at the start, before any weights are on the GPU"),
               "There was no room even for CUDA's context, so the GPU was already full."}};
    }
    if (site_of(failure) != Site::weights) return {};
    return {possible + 10,
            {where(failure, "where weights are first copied to the GPU"),
             "The error comes from CUDA itself and gives no size, which is typical when there is "
             "no room for a CUDA context."}};
  }
  const double others = memory.held_by_others().value_or(0);
  if (!memory.request || others < gib || memory.had_room()) return {};
  const double share = others / *memory.capacity;
  const bool would_have_fitted = *memory.free + others >= memory.request->bytes;
  int weight = share >= 0.3 ? certain + 6 : share >= 0.2 ? likely + 16 : possible + 10;
  if (!would_have_fitted) weight = share >= 0.2 ? possible : strength::none;
  if (share < 0.1) weight = would_have_fitted && share >= 0.05 ? lead + 10 : strength::none;
  return {weight,
          {fmt::format(
               "{} = {} of capacity - {} free - {} used by this process: held by other processes.",
               bytes_text(others), bytes_text(*memory.capacity), bytes_text(*memory.free),
               bytes_text(*memory.capacity - *memory.free - others)),
           fmt::format("If that memory had been free, the allocation of {} would {} fitted.",
                       bytes_text(memory.request->bytes),
                       would_have_fitted ? "have" : "still not have")}};
}

Reading read_bad_ordinal(const Case& failure) {
  Reading reading = strongest(
      {quoted(failure, Symptom::no_such_device, certain + 5,
              "a rank asked for a GPU that it cannot see"),
       quoted(failure, Symptom::shared_device, likely + 5, "two ranks used the same GPU")});
  if (failure.settings.devices > 1) {
    reading.evidence.push_back(
        fmt::format("At least {} ranks were started.", *failure.settings.devices));
  }
  return reading;
}

Reading read_device_busy(const Case& failure) {
  Reading reading = quoted(failure, Symptom::busy_device, certain + 5,
                           "the GPU is in exclusive mode and in use, or is faulty");
  if (site_of(failure) == Site::weights) {
    reading.evidence.push_back(
        where(failure, "where weights are loaded, which every rank tends to do on GPU 0"));
  }
  return reading;
}

Reading read_nccl_p2p(const Case& failure) {
  return strongest({quoted(failure, Symptom::no_peer_access, certain + 5,
                           "the GPUs cannot access each other's memory"),
                    quoted(failure, Symptom::peer_transport, possible + 5,
                           "NCCL failed while it connected two GPUs directly"),
                    quoted(failure, Symptom::first_collective_hung, possible + 5,
                           "the very first collective never finished, which is typical when "
                           "peer-to-peer access is enabled but broken")});
}

Reading read_shared_memory(const Case& failure) {
  if (!failure.event.refusal.empty()) return {};
  return strongest(
      {quoted(failure, Symptom::shared_memory_full, likely + 15,
              "a process got no room in /dev/shm, which has 64 MB in Docker by default"),
       quoted(failure, Symptom::bus_error, possible + 10,
              "that is SIGBUS, which a write to a full /dev/shm causes, although a truncated "
              "memory-mapped file causes it too")});
}

Reading read_rank_timeout(const Case& failure) {
  constexpr std::string_view waited = "this rank waited for another, which was slow or had failed";
  Reading reading = strongest({quoted(failure, Symptom::rank_missing, likely,
                                      "one rank did not join the rendezvous in time"),
                               quoted(failure, Symptom::collective_hung, possible, waited),
                               quoted(failure, Symptom::first_collective_hung, possible, waited)});
  if (reading.strength > strength::none && failure.settings.prepares_data) {
    reading.strength = likely + 15;
    reading.evidence.emplace_back("A rank was still preparing the data.");
  }
  return reading;
}

Reading read_host_ram(const Case& failure) {
  Reading reading =
      strongest({quoted(failure, Symptom::host_full, certain + 5, "the host had no RAM left"),
                 quoted(failure, Symptom::killed, likely,
                        "that is SIGKILL, which the kernel sends when the host or a container is "
                        "out of memory")});
  if (failure.event.symptom == Symptom::driver_full && site_of(failure) == Site::pinning)
    reading = {likely, {where(failure, "where CPU RAM is pinned, which uses no GPU memory")}};
  if (failure.settings.offloads) reading.evidence.emplace_back("The run offloads to CPU RAM.");
  if (!failure.shape) return reading;
  const double parameters = std::min(failure.shape->parameters(), 1e18);
  const bool holds_states = failure.settings.offloads && !failure.settings.lora;
  const int64_t ranks = failure.settings.devices.value_or(1);
  const double bytes = parameters * static_cast<double>(holds_states ? 16 : 4 * ranks);
  reading.evidence.push_back(
      fmt::format("{} = {} parameters x {}.", bytes_text(bytes), grouped(std::llround(parameters)),
                  holds_states ? "16 bytes: the offloaded float32 weights, gradients and moments"
                               : fmt::format("4 bytes x {}, if each loads its own float32 copy",
                                             counted(ranks, "rank"))));
  return reading;
}

}  // namespace longtune::logs
