#include "train/host_step.h"

#include "backend/cpu/cpu_backend.h"

namespace longtune {

HostStep::HostStep(Device& device, const Precision& precision, int64_t capacity, int threads)
    : device_(device), processor_(device.holds_data() ? make_cpu_backend(threads) : nullptr) {
  for (size_t buffer = 0; buffer < buffers; ++buffer) {
    const DType dtype = buffer == weights ? precision.narrow : precision.wide;
    buffers_.at(buffer) =
        device.arena(Space::host).take(Part::transfers, "optimizer's chunk", dtype, 1, capacity);
  }
}

void HostStep::apply(const ChunkState& chunk, const OptimizerStep& update) {
  const ChunkState here{on_host(chunk.masters, masters),
                        {on_host(chunk.moments.mean, mean), on_host(chunk.moments.square, square)},
                        on_host(chunk.gradients, gradients),
                        on_host(chunk.weights, weights)};
  const std::array updated{std::pair{chunk.masters, here.masters},
                           std::pair{chunk.moments.mean, here.moments.mean},
                           std::pair{chunk.moments.square, here.moments.square}};
  int64_t bytes = here.gradients.bytes() + here.weights.bytes();
  copy(here.gradients, chunk.gradients);
  for (const auto& [home, visitor] : updated) {
    copy(visitor, home);
    bytes += 2 * home.bytes();
  }
  const auto work = [here, update](Kernels& kernels) {
    kernels.optimize(here.masters, here.moments, here.gradients, update);
    if (!here.weights.empty()) kernels.convert(here.weights, here.masters);
  };
  run(work, bytes);
  for (const auto& [home, visitor] : updated) copy(home, visitor);
  copy(chunk.weights, here.weights);
}

void HostStep::clear(Tensor moment) {
  const Tensor zeros = on_host(moment, mean);
  run([zeros](Kernels& kernels) { kernels.fill(zeros, 0); }, zeros.bytes());
  copy(moment, zeros);
}

void HostStep::join() { device_.backend().wait(last_); }

Tensor HostStep::on_host(Tensor home, Buffer buffer) const {
  if (home.space() == Space::host || home.empty()) return home;
  return buffers_.at(buffer).slice_columns({0, home.size()});
}

void HostStep::copy(Tensor to, Tensor from) {
  if (to.space() != from.space()) last_ = device_.copy(to, from);
}

void HostStep::run(std::function<void(Kernels&)> work, int64_t bytes) {
  if (!processor_) return device_.backend().rehearsal()->count(&Tally::host_kernel_bytes, bytes);
  last_ = device_.backend().run_on_host(
      [processor = processor_, work = std::move(work)] { work(processor->kernels()); });
}

}  // namespace longtune
