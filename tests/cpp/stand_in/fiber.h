#pragma once

#include <ucontext.h>

#include <array>
#include <cstddef>
#include <memory>

namespace longtune::stand_in {

// A function with a stack of its own, which runs only between a `resume` and its next `pause`.
class Fiber {
 public:
  // `body` must never return or throw.
  explicit Fiber(void (*body)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  void resume() { jump(outside_, inside_); }
  void pause() { jump(inside_, outside_); }

 private:
  struct Side {
    std::array<void*, 5> registers{};  // of __builtin_setjmp
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  static void enter();
  void jump(Side& from, Side& to);
  [[noreturn]] void land_on(Side& side);

  void (*body_)();
  std::unique_ptr<std::byte[]> stack_;
  ucontext_t start_{};
  bool started_ = false;
  Side inside_;
  Side outside_;
};

}  // namespace longtune::stand_in
