#pragma once

#include <array>

#include "backend/cpu/thread_pool.h"
#include "backend/device.h"
#include "core/layout.h"

namespace longtune {

// What the optimizer has of some trained values, wherever each lives. Each is one row. Those that
// this optimizer or precision does not need are empty.
struct TrainedValues {
  Tensor masters;
  Tensor mean;
  Tensor square;
  Tensor gradients;
  Tensor weights;  // the masters, rounded
  // If the moments are 8-bit codes. These two have a row for each block, as the kernels take them.
  Tensor scales;
  Tensor peaks;
  BlockEdges edges;

  bool is_coded() const { return !scales.empty(); }
  // In parts of at most so many values, for `slice`. With codes, they are ranges of blocks.
  Parts parts(int64_t most_values) const;
  TrainedValues slice(Span part) const;
  // Updates the masters and the moments, where they are. `maps` are the dynamic maps.
  void optimize(Kernels& kernels, Tensor maps, OptimizerStep update) const;
};

// The start of `room`, with the type and the shape of `tensor`.
Tensor shaped_like(Tensor tensor, Tensor room);

// The dynamic maps as the kernels take them, in host memory.
Tensor dynamic_maps_on_host();

// The optimizer's arithmetic on the host's vector kernels, for offloaded state. It works in chunks.
// What is not in host memory passes through buffers, so that one chunk is fetched while the one
// before is updated and the one before that is returned, each in a queue of its own.
//
// It has a thread pool of its own: it runs while the caller goes on with kernels, and a pool serves
// one caller at a time.
class HostStep {
 public:
  // `largest` has the types and the homes of all that it will be given, and at least their size.
  HostStep(Device& device, const TrainedValues& largest, int threads);
  HostStep(const HostStep&) = delete;
  HostStep& operator=(const HostStep&) = delete;

  // These only queue the work. It must not depend on a copy that is still in flight.
  void apply(const TrainedValues& values, const OptimizerStep& update);
  void clear_moments(const TrainedValues& values);
  // The end of the last such call, and of all earlier calls of the same function.
  Event end() const { return buffers_.at(last_used_).free; }

 private:
  struct Buffers {
    TrainedValues room;
    Event free;
  };
  using Field = Tensor TrainedValues::*;
  using Work = std::function<void(Kernels&, const TrainedValues&)>;

  void run(const TrainedValues& values, std::span<const Field> read, std::span<const Field> written,
           const Work& work);
  Event compute(const TrainedValues& chunk, int64_t bytes, const Work& work, Event after);

  Device& device_;
  std::unique_ptr<Backend> processor_;  // of one thread; none in a rehearsal
  cpu::ThreadPool pool_;
  int64_t chunk_size_;
  std::array<Buffers, 3> buffers_;
  size_t last_used_ = 0;
};

}  // namespace longtune
