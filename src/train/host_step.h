#pragma once

#include <array>

#include "backend/device.h"
#include "core/layout.h"

namespace longtune {

// What the optimizer has of one chunk of trained values, wherever each lives. Those that this
// optimizer or precision does not need are empty.
struct ChunkState {
  Tensor masters;
  Moments moments;
  Tensor gradients;
  Tensor weights;  // the masters, rounded
};

// The optimizer's arithmetic on the host's vector kernels, for offloaded state. Only gradients and
// rounded weights then travel to or from the device. The work is queued among the device's copies,
// so the caller does not wait for it.
//
// It has a thread pool of its own: it runs on the copy thread while the caller goes on with
// kernels, and a pool serves one caller at a time.
class HostStep {
 public:
  // It has buffers for chunks of `capacity` values.
  HostStep(Device& device, const Precision& precision, int64_t capacity, int threads);

  void apply(const ChunkState& chunk, const OptimizerStep& update);
  void clear(Tensor moment);
  // Makes later kernels run after all of the above.
  void join();

 private:
  enum Buffer { masters, mean, square, gradients, weights, buffers };

  // The tensor itself if it is in host memory, and otherwise its place in a buffer.
  Tensor on_host(Tensor home, Buffer buffer) const;
  void copy(Tensor to, Tensor from);
  void run(std::function<void(Kernels&)> work, int64_t bytes);

  Device& device_;
  std::shared_ptr<Backend> processor_;  // none in a rehearsal
  std::array<Tensor, buffers> buffers_;
  Event last_;
};

}  // namespace longtune
