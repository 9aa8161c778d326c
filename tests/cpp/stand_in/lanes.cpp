#include "stand_in/lanes.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <span>
#include <string>

#include "backend/cuda/device/decoding.h"
#include "backend/cuda/device/elementwise.h"
#include "backend/cuda/device/matmul_attention.h"
#include "backend/cuda/device/moments.h"
#include "backend/cuda/device/quantized.h"
#include "backend/cuda/device/rotary.h"
#include "backend/cuda/device/sampling.h"
#include "core/dtype.h"
#include "stand_in/fiber.h"

namespace longtune::stand_in {
namespace lanes {
namespace {

using cuda::fused::block_threads;
using cuda::fused::warp_threads;
using Entry = void (*)(const void* arguments);

const std::map<std::string_view, Entry>& entries() {
#define LONGTUNE_ENTRY(Kernel)                                       \
  {entry_name(cuda::fused::Kernel{}), [](const void* arguments) {    \
     cuda::fused::Kernel call;                                       \
     std::memcpy(static_cast<void*>(&call), arguments, sizeof call); \
     compute(call);                                                  \
   }},
  static const std::map<std::string_view, Entry> all{LONGTUNE_EACH_FUSED_KERNEL(LONGTUNE_ENTRY)};
#undef LONGTUNE_ENTRY
  return all;
}

// Where a lane has paused.
struct Stop {
  enum class Kind { end, barrier, shuffle } kind = Kind::end;
  int distance = 0;

  bool operator==(const Stop&) const = default;
};

void run_lane();

struct Lane {
  Fiber fiber{run_lane};
  Stop stop;
  float offered = 0;
  float received = 0;
};

// The launch that this thread of the host is running.
struct Grid {
  std::string_view name;
  Entry entry = nullptr;
  const void* arguments = nullptr;
  Lane* lanes = nullptr;
  int64_t blocks = 0;
  int64_t block = 0;
  int thread = 0;
  int64_t blocks_ever = 0;
};

thread_local Grid grid;

void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "%s: expected that %s.\n", std::string{grid.name}.c_str(), claim);
  std::abort();
}

Lane& current_lane() { return grid.lanes[grid.thread]; }

void pause_at(Stop stop) {
  current_lane().stop = stop;
  current_lane().fiber.pause();
}

void run_lane() {
  for (;;) {
    grid.entry(grid.arguments);
    pause_at({Stop::Kind::end});
  }
}

// Every other block runs backwards, so that no kernel can count on an order.
int in_turn(int turn, int count) { return grid.block % 2 == 0 ? turn : count - 1 - turn; }

// A warp runs as far ahead of the others as it may, which exposes a missing barrier.
Stop run_warp(int warp) {
  const std::span<Lane> members{grid.lanes + warp * warp_threads, warp_threads};
  for (;;) {
    for (int turn = 0; turn < warp_threads; ++turn) {
      grid.thread = warp * warp_threads + in_turn(turn, warp_threads);
      current_lane().fiber.resume();
    }
    const Stop stop = members.front().stop;
    for (const Lane& lane : members) require(lane.stop == stop, "a warp's lanes stop together");
    if (stop.kind != Stop::Kind::shuffle) return stop;
    require(stop.distance >= 0 && stop.distance < warp_threads, "a shuffle stays in its warp");
    for (int index = 0; index < warp_threads; ++index) {
      members[index].received = members[index ^ stop.distance].offered;
    }
  }
}

void run_block() {
  constexpr int warps = block_threads / warp_threads;
  ++grid.blocks_ever;
  Stop stop;
  do {
    stop = run_warp(in_turn(0, warps));
    for (int turn = 1; turn < warps; ++turn) {
      require(run_warp(in_turn(turn, warps)) == stop, "all warps reach a barrier, or none");
    }
  } while (stop.kind == Stop::Kind::barrier);
}

}  // namespace
}  // namespace lanes

bool has_kernel(std::string_view name) { return lanes::entries().contains(name); }

void run_on_host(std::string_view name, uint32_t blocks, uint32_t threads, void* arguments) {
  using lanes::grid;
  thread_local const auto all_lanes = std::make_unique<lanes::Lane[]>(lanes::block_threads);
  grid.name = name;
  lanes::require(has_kernel(name), "there is such a kernel");
  lanes::require(blocks > 0 && blocks <= INT32_MAX, "the grid has a size that CUDA takes");
  lanes::require(threads == lanes::block_threads, "a block has the size that the source assumes");
  grid.entry = lanes::entries().at(name);
  grid.arguments = arguments;
  grid.lanes = all_lanes.get();
  grid.blocks = blocks;
  for (grid.block = grid.blocks - 1; grid.block >= 0; --grid.block) lanes::run_block();
}

}  // namespace longtune::stand_in

namespace longtune::cuda::fused {

namespace lanes = stand_in::lanes;

int thread_index() { return lanes::grid.thread; }
int64_t block_index() { return lanes::grid.block; }
int64_t block_count() { return lanes::grid.blocks; }

void barrier() { lanes::pause_at({lanes::Stop::Kind::barrier}); }

float shuffle(float value, int distance) {
  lanes::current_lane().offered = value;
  lanes::pause_at({lanes::Stop::Kind::shuffle, distance});
  return lanes::current_lane().received;
}

template <typename T>
T& shared() {
  thread_local T object;
  thread_local int64_t last_user = 0;
  if (last_user != lanes::grid.blocks_ever) std::memset(&object, 0xFF, sizeof object);  // NaN
  last_user = lanes::grid.blocks_ever;
  return object;
}

void store_words(Words* to, const Words& from) { *to = from; }

void add_atomically(float& sum, float value) { sum += value; }

float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }
uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
float widen_float16(uint16_t bits) { return from_float16(bits); }

uint32_t bfloat16_pair(float low, float high) {
  return to_bfloat16(low) | uint32_t{to_bfloat16(high)} << 16U;
}

}  // namespace longtune::cuda::fused
