#include "plan/hardware.h"

#include "core/text.h"
#include "plan/machine.h"

namespace longtune {

namespace {

constexpr int64_t mebibyte = 1 << 20;

Hardware this_host(Crew crew) {
  // The reserve goes in large steps, so that two runs of one command make the same plan.
  constexpr int64_t step = 256 * mebibyte;
  constexpr int64_t pytorch_bytes = 512 * mebibyte;
  const int64_t own = round_up(resident_bytes() + step / 4, step);
  Hardware host{.devices = crew.devices, .devices_a_host = crew.devices_a_host};
  host.host_reserve_bytes = crew.started ? own : std::max(own, step + pytorch_bytes);
  // Page tables and the file cache need some of what is free.
  host.host_bytes = free_memory_bytes() / 100 * 95 + (crew.started ? crew.devices_a_host : 1) * own;
  return host;
}

// Guesses for an A100, an A40, an RTX 4090 and an H100 on PCIe. They only rank layouts.
Speeds speeds_of(int capability) {
  const auto card = [](double gemm, double attention, double memory) {
    return Speeds{gemm, attention, memory, 20e9, {15e9, 10e9}, 5e-6, 0.9};
  };
  if (capability < 86) return card(220e12, 160e12, 1400e9);
  if (capability < 89) return card(100e12, 80e12, 600e9);
  if (capability < 90) return card(140e12, 120e12, 850e9);
  return card(600e12, 280e12, 2600e9);
}

}  // namespace

double Speeds::seconds(const Tally& tally) const {
  const auto sending = [&](Traffic traffic) {
    return traffic.within_host / sent_bytes.within_host +
           traffic.between_hosts / sent_bytes.between_hosts;
  };
  const double computing = tally.gemm_operations / gemm_operations +
                           tally.attention_operations / attention_operations +
                           tally.kernel_bytes / kernel_bytes + tally.launches * seconds_a_launch;
  const double moving = tally.copied_bytes / copied_bytes + sending(tally.overlapped);
  return computing + moving - overlap * std::min(computing, moving) + sending(tally.blocking);
}

Hardware this_cpu(int threads, Traits traits, Crew crew) {
  constexpr double gemm_a_thread = 80e9;  // Round figures for one AVX2 core.
  constexpr double attention_a_thread = 65e9;
  Hardware cpu = this_host(crew);
  cpu.name = "CPU, " + counted(threads, "thread");
  cpu.traits = traits;
  cpu.speeds = {
      gemm_a_thread * threads, attention_a_thread * threads, 20e9, 8e9, {1e9, 1e9}, 5e-6, 0};
  cpu.tile_sizes = {1024, 512, 256, 128, 64};
  cpu.shared_bytes =
      std::max<int64_t>(cpu.host_bytes - crew.devices_a_host * cpu.host_reserve_bytes, 0);
  cpu.device_bytes = *cpu.shared_bytes / crew.devices_a_host;
  return cpu;
}

Hardware this_gpu(const Card& card, Traits traits, Crew crew) {
  // The driver cannot say what it took for the context, since it needs one to say anything.
  constexpr int64_t context_bytes = 640 * mebibyte;
  // cuBLAS loads a kernel when a shape first calls for it, which may be after the warm-up.
  constexpr int64_t late_bytes = 256 * mebibyte;
  const int64_t taken = context_bytes + round_up(card.library_bytes, 64 * mebibyte);
  constexpr int64_t communicator_bytes = 1024 * mebibyte;
  Hardware gpu = this_host(crew);
  gpu.name = card.name;
  gpu.traits = traits;
  gpu.speeds = speeds_of(card.capability);
  gpu.tile_sizes = {8192, 4096, 2048, 1024, 512, 256};
  gpu.device_bytes = std::min(card.free_bytes + taken, card.total_bytes);
  gpu.device_reserve_bytes = taken + late_bytes + (crew.started ? 0 : communicator_bytes);
  return gpu;
}

Hardware common_to(const Team& team, Hardware own) {
  const auto least = [&](int64_t& value) { value = std::ranges::min(team.share(value)); };
  const auto most = [&](int64_t& value) { value = std::ranges::max(team.share(value)); };
  least(own.device_bytes);
  least(own.host_bytes);
  if (own.shared_bytes) least(*own.shared_bytes);
  most(own.devices_a_host);
  most(own.device_reserve_bytes);
  most(own.host_reserve_bytes);
  most(own.traits.workspace_bytes);
  own.traits.plain_row_kernels = team.any(own.traits.plain_row_kernels);
  own.speeds = team.share(own.speeds).front();
  return own;
}

}  // namespace longtune
