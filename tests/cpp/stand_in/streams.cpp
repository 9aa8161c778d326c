#include "stand_in/streams.h"

#include <cstring>

#include "stand_in/gpu.h"

namespace longtune::stand_in {
namespace {

bool is_device_memory(Span bytes) {
  return holds(gpu().memory.allocation_around(bytes.begin), bytes);
}

bool can_be_copied(Span bytes) {
  return is_device_memory(bytes) || holds(gpu().pinned.registration_around(bytes.begin), bytes);
}

void run_copy(Span to, Span from) {
  std::vector<Span> on_device;
  const auto place = [&](Span bytes) {
    if (!is_device_memory(bytes)) return gpu().pinned.use(bytes);
    return pointer_to(on_device.emplace_back(bytes).begin);
  };
  std::byte* target = place(to);
  const std::byte* source = place(from);
  const Shown shown{on_device};
  std::memcpy(target, source, to.size());
}

}  // namespace

void Streams::Stream::run_until(int64_t count) {
  for (; copies_done < count; ++copies_done) {
    const Copy& next = pending.front();
    if (next.task) gpu().pinned.settle();
    next.task ? next.task() : run_copy(next.to, next.from);
    pending.pop_front();
  }
}

void Streams::destroy(CUstream stream) {
  expect(streams_.at(stream).pending.empty(), "every copy is waited for");
  streams_.destroy(stream);
}

void Streams::copy(Span to, Span from, CUstream stream) {
  require(!to.empty() && can_be_copied(to) && can_be_copied(from),
          "each side of a copy lies in one allocation or in registered pages");
  // The driver makes the host wait for a copy between two of the host's buffers.
  require(is_device_memory(to) || is_device_memory(from), "a copy has a side on the device");
  require(!meet(to, from), "the sides of a copy lie apart");
  enqueue({to, from}, stream);
}

void Streams::call_host(std::function<void()> task, CUstream stream) {
  enqueue({.task = std::move(task)}, stream);
}

void Streams::enqueue(Copy copy, CUstream stream) {
  require(stream != nullptr, "copies have a stream of their own");
  Stream& queue = streams_.at(stream);
  expect(std::max(queue.after_kernels, kernels_awaited_by_host_) == kernels_,
         "a copy is ordered after the kernels that came before it");
  queue.pending.push_back(std::move(copy));
}

void Streams::record(CUevent event, CUstream stream) { events_.at(event) = end_of(stream); }

void Streams::wait(CUstream stream, CUevent event) {
  const std::optional<Mark>& mark = events_.at(event);
  require(mark.has_value(), "an event is recorded before it is waited for");
  reach(*mark);
  if (stream == nullptr) return;
  int64_t& after_kernels = streams_.at(stream).after_kernels;
  after_kernels = std::max(after_kernels, mark->kernels);
}

void Streams::synchronize(CUstream stream) {
  const Mark end = end_of(stream);
  reach(end);
  kernels_awaited_by_host_ = std::max(kernels_awaited_by_host_, end.kernels);
  gpu().pinned.settle();
  ++gpu().readings.host_waits;
}

void Streams::expect_no_copy_of(Span bytes) {
  for (Stream& stream : streams_) {
    const bool in_flight = std::any_of(
        stream.pending.begin(), stream.pending.end(),
        [&](const Copy& copy) { return meet(copy.to, bytes) || meet(copy.from, bytes); });
    expect(!in_flight, "memory is not given back with a copy in flight");
    if (in_flight) stream.run_until(stream.copies());
  }
}

Streams::Mark Streams::end_of(CUstream stream) {
  if (stream == nullptr) return {kernels_};
  const Stream& queue = streams_.at(stream);
  return {queue.after_kernels, stream, queue.copies()};
}

void Streams::reach(const Mark& mark) {
  if (mark.stream != nullptr) streams_.at(mark.stream).run_until(mark.copies);
}

}  // namespace longtune::stand_in
