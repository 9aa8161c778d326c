#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "backend/backend.h"

namespace longtune {

// Host memory with every page touched.
Memory allocate_pages(Space space, int64_t bytes);

// Memory and copies for a back end whose device is the CPU. Tasks run on a thread of their own. A
// copy has finished when its call returns, unless it is queued behind a task.
class HostBackend : public Backend {
 public:
  HostBackend() = default;
  ~HostBackend() override;

  Memory allocate(Space space, int64_t bytes) override { return allocate_pages(space, bytes); }
  Event copy(Tensor to, Tensor from) override;
  Event run_on_host(std::function<void()> task) override;
  void wait(Event event) override;
  void finish() override { wait({started_}); }

 private:
  // Copies between flat tensors, on the thread that calls the kernels.
  virtual void copy_now(Tensor to, Tensor from);
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  int64_t started_ = 0;
  std::atomic<int64_t> done_ = 0;
  bool ending_ = false;
  std::thread server_;
};

}  // namespace longtune
