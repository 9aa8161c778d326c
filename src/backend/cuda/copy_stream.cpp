#include "backend/cuda/copy_stream.h"

#include "core/error.h"

namespace longtune::cuda {
namespace {

constexpr unsigned non_blocking = 1;    // CU_STREAM_NON_BLOCKING: not tied to the default stream
constexpr unsigned without_timing = 2;  // CU_EVENT_DISABLE_TIMING

}  // namespace

CopyStream::CopyStream(const Driver& driver) : driver_(driver) {
  driver.create_stream(&stream_, non_blocking);
  driver.create_event(&computed_, without_timing);
  for (Handle& event : copied_) driver.create_event(&event, without_timing);
}

CopyStream::~CopyStream() {
  for (Handle event : copied_) driver_.destroy_event.quietly(event);
  driver_.destroy_event.quietly(computed_);
  driver_.destroy_stream.quietly(stream_);
}

Event CopyStream::copy(Tensor to, Tensor from) {
  ensure(to.contiguous() && from.contiguous() && to.dtype() == from.dtype() &&
             to.size() == from.size(),
         "a copy is between contiguous tensors of one type and size");
  if (to.empty()) return {};
  driver_.record_event(computed_, compute_stream);
  driver_.wait_for_event(stream_, computed_, 0);
  driver_.copy(to.address(), from.address(), to.bytes(), stream_);
  driver_.record_event(event_of(++started_), stream_);
  return {started_};
}

void CopyStream::wait(Event event) {
  if (event.number <= awaited_) return;
  driver_.wait_for_event(compute_stream, event_of(event.number), 0);
  awaited_ = event.number;
}

void CopyStream::finish() {
  wait({started_});
  driver_.synchronize(compute_stream);
}

}  // namespace longtune::cuda
