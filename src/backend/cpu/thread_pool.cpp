#include "backend/cpu/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace longtune::cpu {
namespace {

// Long enough to bridge the gap between two kernels, which waking a thread would often outlast.
constexpr std::chrono::microseconds spin_time{200};

}  // namespace

ThreadPool::ThreadPool(int threads) {
  ensure(threads >= 1, "a pool has a thread");
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail(Failure::machine,
         "The system started only {} of {} threads ({}). Ask for fewer, or raise the process's "
         "limits (ulimit -u).",
         this->threads(), threads, error.what());
  }
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

// The spin yields, so that it takes no time from threads that have work when cores are scarce.
template <typename Condition>
void ThreadPool::wait_until(std::condition_variable& signal, Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  while (!holds()) {
    if (std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock{mutex_};
      signal.wait(lock, holds);
      return;
    }
  }
}

void ThreadPool::run_loop(Loop loop) {
  if (loop.tasks == 1 || workers_.empty()) {
    for (int64_t task = 0; task < loop.tasks; ++task) loop.call(loop.body, task, 0);
    return;
  }
  {
    const std::lock_guard lock{mutex_};
    loop_ = loop;
    unfinished_ = loop.tasks;
    unclaimed_ = loop.tasks;
  }
  posted_.notify_all();
  run_unclaimed(0);
  wait_until(finished_, [this] { return unfinished_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::serve(int thread) {
  while (!stopping_) {
    run_unclaimed(thread);
    wait_until(posted_, [this] { return unclaimed_ > 0 || stopping_; });
  }
}

void ThreadPool::run_unclaimed(int thread) {
  for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    try {
      loop_.call(loop_.body, loop_.tasks - left, thread);
    } catch (...) {
      const std::lock_guard lock{mutex_};
      failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) {
      const std::lock_guard lock{mutex_};
      finished_.notify_one();
    }
  }
}

}  // namespace longtune::cpu
