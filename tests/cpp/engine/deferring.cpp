#include "engine/deferring.h"

#include <algorithm>
#include <cstring>

namespace longtune {
namespace {

// Bytes of all ones are NaN in every floating-point type.
void poison_on_host(Tensor tensor) {
  std::memset(tensor.data(), 0xFF, static_cast<size_t>(tensor.bytes()));
}

Tensor bytes_at(Space space, uintptr_t address, int64_t bytes) {
  return {space, address, DType::byte, 1, bytes};
}

bool overlap(Tensor a, Tensor b) {
  const auto end = [](Tensor tensor) { return tensor.address() + tensor.bytes(); };
  return a.space() == b.space() && a.address() < end(b) && b.address() < end(a);
}

}  // namespace

Deferring::Deferring(Backend& inner)
    : inner_(inner), poison_(inner.allocate(Space::host, 1 << 16)) {
  poison_on_host(bytes_at(Space::host, poison_.address, poison_.bytes));
}

Memory Deferring::allocate(Space space, int64_t bytes) {
  Memory memory = inner_.allocate(space, bytes);
  memory.on_release = [this](Tensor released) { poison(released); };
  poison(bytes_at(space, memory.address, bytes));
  return memory;
}

Event Deferring::copy(Tensor to, Tensor from) {
  if (!awaits_a_copy(to)) poison(to);
  pending_.push_back({to, from});
  return {done_ + std::ssize(pending_)};
}

Event Deferring::run_on_host(std::function<void()> task) {
  pending_.push_back({.task = std::move(task)});
  return {done_ + std::ssize(pending_)};
}

void Deferring::wait(Event event) {
  for (; done_ < event.number; ++done_) {
    const Copy& next = pending_.front();
    inner_.wait(next.task ? inner_.run_on_host(next.task) : inner_.copy(next.to, next.from));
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

void Deferring::poison(Tensor tensor) {
  if (tensor.space() == Space::host) {
    inner_.finish();
    return poison_on_host(tensor);
  }
  for (int64_t offset = 0; offset < tensor.bytes(); offset += poison_.bytes) {
    const int64_t bytes = std::min(poison_.bytes, tensor.bytes() - offset);
    inner_.wait(inner_.copy(bytes_at(Space::device, tensor.address() + offset, bytes),
                            bytes_at(Space::host, poison_.address, bytes)));
  }
}

Ticket DeferringNetwork::start(const Exchange& exchange) {
  for (const Exchange::Transfer& receive : exchange.receives) backend_.poison(receive.tensor);
  pending_.push_back(exchange);
  return {done_ + std::ssize(pending_)};
}

void DeferringNetwork::wait(Ticket ticket) {
  for (; done_ < ticket.number; ++done_) {
    inner_.run(pending_.front());
    pending_.pop_front();
  }
}

}  // namespace longtune
