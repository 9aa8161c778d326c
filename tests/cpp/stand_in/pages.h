#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/span.h"

// Memory is named by spans of addresses, since the driver's callers pass numbers.
namespace longtune::stand_in {

inline Span addresses(uint64_t first, size_t bytes) {
  return {static_cast<int64_t>(first), static_cast<int64_t>(first + bytes)};
}

inline Span addresses(const void* first, size_t bytes) {
  return addresses(reinterpret_cast<uintptr_t>(first), bytes);
}

inline std::byte* pointer_to(int64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline bool holds(Span whole, Span part) { return whole.overlap(part) == part; }

inline bool meet(Span some, Span others) { return !some.overlap(others).empty(); }

inline int64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

inline void set_visible(Span bytes, bool visible) {
  const int64_t first_page = bytes.begin / page_bytes() * page_bytes();
  mprotect(pointer_to(first_page), bytes.end - first_page,
           visible ? PROT_READ | PROT_WRITE : PROT_NONE);
}

// Shows or hides the pages around some bytes while it lives.
template <bool visible>
class Visibility {
 public:
  explicit Visibility(std::vector<Span> spans) : spans_(std::move(spans)) {
    for (const Span bytes : spans_) set_visible(bytes, visible);
  }
  Visibility(const Visibility&) = delete;
  Visibility& operator=(const Visibility&) = delete;
  ~Visibility() {
    for (const Span bytes : spans_) set_visible(bytes, !visible);
  }

 private:
  std::vector<Span> spans_;
};

using Shown = Visibility<true>;
using Hidden = Visibility<false>;

}  // namespace longtune::stand_in
