#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "longtune/error.h"

namespace longtune {

template <typename... Args>
[[noreturn]] void fail(Failure failure, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(failure, fmt::format(format, std::forward<Args>(args)...));
}

// The user's options, data or model files are at fault.
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  fail(Failure::input, format, std::forward<Args>(args)...);
}

// For what only a bug in longtune can break. `claim` says what should have held.
inline void ensure(bool holds, const char* claim) {
  if (!holds) fail(Failure::run, "A fault in longtune: expected that {}.", claim);
}

}  // namespace longtune
