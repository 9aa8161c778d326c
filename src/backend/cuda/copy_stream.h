#pragma once

#include <array>

#include "backend/backend.h"
#include "backend/cuda_driver.h"

namespace longtune::cuda {

// Copies on a stream of their own, tied to the compute stream by events. The host never waits.
class CopyStream {
 public:
  // Host memory is pinned in pieces that end at multiples of `piece_bytes`.
  CopyStream(const Driver& driver, int64_t piece_bytes);
  CopyStream(const CopyStream&) = delete;
  CopyStream& operator=(const CopyStream&) = delete;
  ~CopyStream();

  // The same pages, pinned for as long as they last.
  Memory pinned(Memory pages) const;

  // These do what the methods of Backend with the same names do.
  Event copy(Tensor to, Tensor from);
  Event run_on_host(std::function<void()> task);
  void wait(Event event);
  void finish();

 private:
  // Events are reused in turn. Copies run in order, so one that now marks a later copy is still
  // safe to wait for.
  Handle event_of(int64_t copy) const { return copied_.at(copy % std::ssize(copied_)); }

  void follow_kernels() const;
  Event mark_end();

  // Calls `body(offsets)` for each piece of so many bytes from a host address on.
  template <typename Body>
  void each_piece(uintptr_t address, int64_t bytes, Body body) const;

  const Driver& driver_;
  int64_t piece_bytes_;
  Handle stream_ = nullptr;
  Handle computed_ = nullptr;
  std::array<Handle, 64> copied_{};
  int64_t started_ = 0;
  int64_t awaited_ = 0;
};

}  // namespace longtune::cuda
