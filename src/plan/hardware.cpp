#include "plan/hardware.h"

#include "core/text.h"
#include "plan/machine.h"

namespace longtune {

double Speeds::seconds(const Tally& tally) const {
  return tally.gemm_operations / gemm_operations +
         tally.attention_operations / attention_operations + tally.kernel_bytes / kernel_bytes +
         tally.copied_bytes / copied_bytes + tally.launches * seconds_a_launch;
}

Hardware this_cpu(int threads, Traits traits) {
  constexpr double gemm_a_thread = 80e9;  // Round figures for one AVX2 core.
  constexpr double attention_a_thread = 65e9;
  // The reserve goes in large steps, so that two runs of one command make the same plan.
  constexpr int64_t reserve_step = int64_t{256} << 20;
  // Page tables and the file cache need some of what is free.
  const int64_t usable = free_memory_bytes() / 100 * 95;
  const int64_t reserve = round_up(resident_bytes() + reserve_step / 4, reserve_step);
  return {"CPU, " + counted(threads, "thread"),
          traits,
          {gemm_a_thread * threads, attention_a_thread * threads, 20e9, 8e9, 5e-6},
          {1024, 512, 256, 128, 64},
          usable,
          usable + reserve,
          reserve,
          usable};
}

}  // namespace longtune
