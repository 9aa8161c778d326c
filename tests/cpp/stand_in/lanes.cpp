#include "stand_in/lanes.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/device/decoding.h"
#include "backend/cuda/device/delta/chunks.h"
#include "backend/cuda/device/delta/tokens.h"
#include "backend/cuda/device/elementwise.h"
#include "backend/cuda/device/gates.h"
#include "backend/cuda/device/grouped_gemm.h"
#include "backend/cuda/device/matmul_attention.h"
#include "backend/cuda/device/moments.h"
#include "backend/cuda/device/quantized.h"
#include "backend/cuda/device/rotary.h"
#include "backend/cuda/device/routing.h"
#include "backend/cuda/device/sampling.h"
#include "backend/cuda/fused_list.h"
#include "core/dtype.h"
#include "stand_in/fiber.h"
#include "stand_in/tensor_cores.h"

namespace longtune::stand_in {
namespace lanes {
namespace {

using cuda::fused::block_threads;
using cuda::fused::warp_threads;
using cuda::fused::Words;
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
  enum class Kind { end, barrier, shuffle, ldmatrix, ldmatrix_trans, mma } kind = Kind::end;
  int distance = 0;

  bool operator==(const Stop&) const = default;
};

void run_lane();

// A copy to shared memory. Its target is garbage from its start until the latest moment that it may
// end, which exposes both a stage that is filled too early and one that is read too early.
struct PendingCopy {
  Words* to;
  Words words;
  int64_t batch;
};

struct Lane {
  Fiber fiber{run_lane};
  Stop stop;
  float offered = 0;
  float received = 0;
  std::vector<PendingCopy> copies;
  int64_t closed_batches = 0;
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
  // The operands of the warp that is running.
  OfLanes<const Words*> rows{};
  OfLanes<Words> squares{};
  OfLanes<MmaRegisters> registers{};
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
    require(current_lane().copies.empty(), "a thread awaits all of its copies");
    pause_at({Stop::Kind::end});
  }
}

// Every other block runs backwards, so that no kernel can count on an order.
int in_turn(int turn, int count) { return grid.block % 2 == 0 ? turn : count - 1 - turn; }

void execute_together(std::span<Lane> members, Stop stop) {
  if (stop.kind == Stop::Kind::mma) return mma(grid.registers);
  if (stop.kind != Stop::Kind::shuffle) {
    require(is_free_of_bank_conflicts(grid.rows), "a square's rows are in different banks");
    grid.squares = ldmatrix(grid.rows, stop.kind == Stop::Kind::ldmatrix_trans);
    return;
  }
  require(stop.distance >= 0 && stop.distance < warp_threads, "a shuffle stays in its warp");
  for (int index = 0; index < warp_threads; ++index) {
    members[index].received = members[index ^ stop.distance].offered;
  }
}

Words load_squares_by(Stop::Kind instruction, const Words* row) {
  grid.rows[grid.thread % warp_threads] = row;
  pause_at({instruction});
  return grid.squares[grid.thread % warp_threads];
}

void finish_copies(int unfinished_batches) {
  Lane& lane = current_lane();
  std::erase_if(lane.copies, [&](const PendingCopy& copy) {
    const bool is_due = copy.batch < lane.closed_batches - unfinished_batches;
    if (is_due) *copy.to = copy.words;
    return is_due;
  });
}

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
    if (stop.kind == Stop::Kind::end || stop.kind == Stop::Kind::barrier) return stop;
    execute_together(members, stop);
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

void start_copy(Words* to, const void* from, bool reads) {
  lanes::require(reinterpret_cast<uintptr_t>(from) % sizeof(Words) == 0, "a copy is aligned");
  lanes::Lane& lane = lanes::current_lane();
  lane.copies.push_back({to, {}, lane.closed_batches});
  if (reads) std::memcpy(&lane.copies.back().words, from, sizeof(Words));
  std::memset(to, 0xFF, sizeof(Words));
}

void close_copies() { ++lanes::current_lane().closed_batches; }

template <int batches>
void await_copies() {
  lanes::finish_copies(batches);
}

Words load_squares(const Words* row) {
  return lanes::load_squares_by(lanes::Stop::Kind::ldmatrix, row);
}

Words load_squares_transposed(const Words* row) {
  return lanes::load_squares_by(lanes::Stop::Kind::ldmatrix_trans, row);
}

void multiply_add(ProductSums& sums, const Words& a, uint32_t b_left, uint32_t b_right) {
  stand_in::MmaRegisters& own = lanes::grid.registers[thread_index() % warp_threads];
  own = {a, {b_left, b_right}, sums};
  lanes::pause_at({lanes::Stop::Kind::mma});
  sums = own.c;
}

void add_atomically(float& sum, float value) { sum += value; }

float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }
uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
float widen_float16(uint16_t bits) { return from_float16(bits); }

uint32_t bfloat16_pair(float low, float high) {
  return to_bfloat16(low) | uint32_t{to_bfloat16(high)} << 16U;
}

}  // namespace longtune::cuda::fused
