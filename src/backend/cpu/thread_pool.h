#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace longtune::cpu {

// Threads that live as long as the pool. The caller counts as one of them, and waits only for tasks
// that were begun, so a thread that the system does not schedule holds nothing up.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(task, thread) for each task in [0, tasks), and returns when all are done. Tasks
  // begin in order, on whichever thread is free. One call at a time.
  template <typename Body>
  void run(int64_t tasks, const Body& body) {
    run_loop({tasks, &body, [](const void* erased, int64_t task, int thread) {
                (*static_cast<const Body*>(erased))(task, thread);
              }});
  }

 private:
  struct Loop {
    int64_t tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int64_t task, int thread) = nullptr;
  };

  void run_loop(Loop loop);
  void serve(int thread);
  void run_unclaimed(int thread);
  void stop();
  template <typename Condition>
  void wait_until(std::condition_variable& signal, Condition holds);

  Loop loop_;  // A thread may read it only while it holds a claim on a task.
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::vector<std::thread> workers_;
};

}  // namespace longtune::cpu
