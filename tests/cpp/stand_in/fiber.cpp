#include "stand_in/fiber.h"

#include <sanitizer/common_interface_defs.h>

#include <cstdlib>
#include <utility>

// Null without AddressSanitizer, which must be told of every change of stack.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace longtune::stand_in {
namespace {

// No power of two, which would put the tops of all stacks in one set of the cache.
constexpr size_t fiber_stack_bytes = (128 << 10) + 320;

thread_local Fiber* starting_fiber = nullptr;

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body), stack_(new std::byte[fiber_stack_bytes]) {
  inside_.stack = stack_.get();
  inside_.stack_bytes = fiber_stack_bytes;
  getcontext(&start_);
  start_.uc_stack = {.ss_sp = stack_.get(), .ss_size = fiber_stack_bytes};
  makecontext(&start_, enter, 0);
}

void Fiber::enter() {
  Fiber& fiber = *starting_fiber;
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(nullptr, &fiber.outside_.stack, &fiber.outside_.stack_bytes);
  }
  fiber.body_();
}

// swapcontext would make a system call each time.
[[gnu::noinline, gnu::no_sanitize_address]] void Fiber::jump(Side& from, Side& to) {
  void* frames = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&frames, to.stack, to.stack_bytes);
  }
  if (__builtin_setjmp(from.registers.data()) == 0) land_on(to);
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(frames, &to.stack, &to.stack_bytes);
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void Fiber::land_on(Side& side) {
  if (std::exchange(started_, true)) __builtin_longjmp(side.registers.data(), 1);
  starting_fiber = this;
  setcontext(&start_);
  std::abort();
}

}  // namespace longtune::stand_in
