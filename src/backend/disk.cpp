#include "backend/disk.h"

namespace longtune {

Disk::Disk(Backend& backend, const Path& folder, int64_t bytes, Tensor staging)
    : backend_(backend), file_(folder, File::Mode::scratch), staging_(staging) {
  file_.reserve(bytes);
}

Event Disk::copy(Tensor to, Tensor from) {
  if (to.space() != Space::device && from.space() != Space::device) return transfer(to, from);
  const Span all{0, to.bytes()};
  const auto bytes = [&](Tensor tensor, Span span) {
    return Tensor{tensor.space(), tensor.address(), DType::byte, 1, span.end}.slice_columns(span);
  };
  Event last;
  for (const Span span : Parts{all, staging_.bytes()}) {
    const Tensor staged = staging_.slice_columns({0, span.size()});
    if (from.space() == Space::disk) {
      transfer(staged, bytes(from, span));
      last = backend_.copy(bytes(to, span), staged);
    } else {
      static_cast<void>(backend_.copy(staged, bytes(from, span)));
      last = transfer(bytes(to, span), staged);
    }
  }
  return last;
}

void Disk::check() {
  if (failure_) std::rethrow_exception(failure_);
}

Event Disk::transfer(Tensor to, Tensor from) {
  return backend_.run_on_host([this, to, from] {
    try {
      if (to.space() == Space::disk) {
        file_.write(static_cast<int64_t>(to.address()), from.data(), from.bytes());
      } else {
        file_.read(static_cast<int64_t>(from.address()), to.data(), to.bytes());
      }
    } catch (const std::exception&) {
      if (!failure_) failure_ = std::current_exception();
    }
  });
}

}  // namespace longtune
