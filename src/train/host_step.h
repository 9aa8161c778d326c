#pragma once

#include <array>

#include "backend/device.h"
#include "core/layout.h"

namespace longtune {

// What the optimizer has of one chunk of trained values, wherever each lives. Those that a rule or
// a precision does without are empty.
struct ChunkState {
  Tensor masters;
  Moments moments;
  Tensor gradients;
  Tensor weights;  // the masters, rounded
};

// The optimizer's arithmetic on the host's vector kernels, for state that lives away from the
// device. Only gradients and rounded weights then cross the link. The work takes its turn among the
// device's copies, so the caller does not wait for it.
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

  // The tensor itself if it is the host's, and else its place in a buffer.
  Tensor on_host(Tensor home, Buffer buffer) const;
  void copy(Tensor to, Tensor from);
  void run(std::function<void(Kernels&)> work, int64_t bytes);

  Device& device_;
  std::shared_ptr<Backend> processor_;  // none in a rehearsal
  std::array<Tensor, buffers> buffers_;
  Event last_;
};

}  // namespace longtune
