#pragma once

#include <cuda.h>

#include <deque>
#include <functional>
#include <optional>

#include "core/span.h"
#include "stand_in/handles.h"

namespace longtune::stand_in {

// The default stream computes, and does so at once. Any other only copies, and only when something
// waits for it.
class Streams {
 public:
  void create(CUstream* stream) { streams_.create(stream); }
  void create(CUevent* event) { events_.create(event); }
  void destroy(CUstream stream);
  void destroy(CUevent event) { events_.destroy(event); }

  // A kernel or an operator runs.
  void compute() { ++kernels_; }

  void copy(Span to, Span from, CUstream stream);
  void call_host(std::function<void()> task, CUstream stream);
  void record(CUevent event, CUstream stream);
  void wait(CUstream stream, CUevent event);
  void synchronize(CUstream stream);

  // For memory that is about to go.
  void expect_no_copy_of(Span bytes);

 private:
  struct Copy {
    Span to;
    Span from;
    std::function<void()> task;  // in their place
  };

  struct Stream {
    int64_t after_kernels = 0;
    int64_t copies_done = 0;
    std::deque<Copy> pending;

    int64_t copies() const { return copies_done + std::ssize(pending); }
    void run_until(int64_t count);
  };

  // What had been started when an event was recorded.
  struct Mark {
    int64_t kernels = 0;
    CUstream stream = nullptr;
    int64_t copies = 0;
  };

  void enqueue(Copy copy, CUstream stream);
  Mark end_of(CUstream stream);
  void reach(const Mark& mark);

  Handles<Stream> streams_;
  Handles<std::optional<Mark>> events_;
  int64_t kernels_ = 0;
  int64_t kernels_awaited_by_host_ = 0;
};

}  // namespace longtune::stand_in
