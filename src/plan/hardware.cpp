#include "plan/hardware.h"

#include "core/text.h"
#include "plan/machine.h"

namespace longtune {

namespace {

constexpr int64_t mebibyte = 1 << 20;

Hardware this_host() {
  // The reserve goes in large steps, so that two runs of one command make the same plan.
  constexpr int64_t step = 256 * mebibyte;
  Hardware host;
  host.host_reserve_bytes = round_up(resident_bytes() + step / 4, step);
  // Page tables and the file cache need some of what is free.
  host.host_bytes = free_memory_bytes() / 100 * 95 + host.host_reserve_bytes;
  return host;
}

// Guesses for an A100, an A40, an RTX 4090 and an H100 on PCIe. They only rank layouts.
Speeds speeds_of(int capability) {
  constexpr double link = 20e9;
  constexpr double launch = 5e-6;
  if (capability < 86) return {220e12, 160e12, 1400e9, link, launch};
  if (capability < 89) return {100e12, 80e12, 600e9, link, launch};
  if (capability < 90) return {140e12, 120e12, 850e9, link, launch};
  return {600e12, 280e12, 2600e9, link, launch};
}

}  // namespace

double Speeds::seconds(const Tally& tally) const {
  return tally.gemm_operations / gemm_operations +
         tally.attention_operations / attention_operations + tally.kernel_bytes / kernel_bytes +
         tally.copied_bytes / copied_bytes + tally.launches * seconds_a_launch;
}

Hardware this_cpu(int threads, Traits traits) {
  constexpr double gemm_a_thread = 80e9;  // Round figures for one AVX2 core.
  constexpr double attention_a_thread = 65e9;
  Hardware cpu = this_host();
  cpu.name = "CPU, " + counted(threads, "thread");
  cpu.traits = traits;
  cpu.speeds = {gemm_a_thread * threads, attention_a_thread * threads, 20e9, 8e9, 5e-6};
  cpu.tile_sizes = {1024, 512, 256, 128, 64};
  cpu.device_bytes = cpu.host_bytes - cpu.host_reserve_bytes;
  cpu.shared_bytes = cpu.device_bytes;
  return cpu;
}

Hardware this_gpu(const Card& card, Traits traits) {
  // The driver cannot say what it took for the context, since it needs one to say anything.
  constexpr int64_t context_bytes = 640 * mebibyte;
  // cuBLAS loads a kernel when a shape first calls for it, which may be after the warm-up.
  constexpr int64_t late_bytes = 256 * mebibyte;
  const int64_t taken = context_bytes + round_up(card.library_bytes, 64 * mebibyte);
  Hardware gpu = this_host();
  gpu.name = card.name;
  gpu.traits = traits;
  gpu.speeds = speeds_of(card.capability);
  gpu.tile_sizes = {8192, 4096, 2048, 1024, 512, 256};
  gpu.device_bytes = std::min(card.free_bytes + taken, card.total_bytes);
  gpu.device_reserve_bytes = taken + late_bytes;
  return gpu;
}

}  // namespace longtune
