#include "backend/deferring.h"

#include <algorithm>
#include <cstring>

namespace longtune {
namespace {

bool overlap(Tensor a, Tensor b) {
  const auto end = [](Tensor tensor) { return tensor.address() + tensor.bytes(); };
  return a.space() == b.space() && a.address() < end(b) && b.address() < end(a);
}

}  // namespace

Memory Deferring::allocate(Space space, int64_t bytes) {
  Memory memory = inner_.allocate(space, bytes);
  memory.on_release = [this](Tensor released) { poison(released); };
  poison({space, memory.address, DType::byte, 1, bytes});
  return memory;
}

Event Deferring::copy(Tensor to, Tensor from) {
  if (!awaits_a_copy(to)) poison(to);
  pending_.push_back({to, from});
  return {done_ + std::ssize(pending_)};
}

void Deferring::wait(Event event) {
  for (; done_ < event.number; ++done_) {
    inner_.wait(inner_.copy(pending_.front().to, pending_.front().from));
    pending_.pop_front();
  }
}

void Deferring::finish() {
  wait({done_ + std::ssize(pending_)});
  inner_.finish();
}

bool Deferring::awaits_a_copy(Tensor tensor) const {
  return std::any_of(pending_.begin(), pending_.end(), [&](const Copy& copy) {
    return overlap(tensor, copy.to) || overlap(tensor, copy.from);
  });
}

// Bytes of all ones are NaN in every floating-point type.
void Deferring::poison(Tensor tensor) {
  inner_.finish();
  std::memset(tensor.data(), 0xFF, static_cast<size_t>(tensor.bytes()));
}

}  // namespace longtune
