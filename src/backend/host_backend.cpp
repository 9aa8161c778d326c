#include "backend/host_backend.h"

#include <sys/mman.h>

#include <cstring>

#include "core/convert.h"
#include "core/error.h"

namespace longtune {

Memory allocate_pages(Space space, int64_t bytes) {
  const auto size = static_cast<size_t>(std::max<int64_t>(bytes, 1));
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    fail(Failure::machine,
         "The system refused {} bytes of memory. Raise the process's limits (ulimit -v), or set "
         "--device_memory below them.",
         bytes);
  }
  std::shared_ptr<void> owner{pages, [size](void* mapped) { munmap(mapped, size); }};
  madvise(pages, size, MADV_HUGEPAGE);  // Advice only: fewer page-table misses where it is taken.
  std::memset(pages, 0, size);
  return {space, reinterpret_cast<uintptr_t>(pages), bytes, std::move(owner), {}};
}

Event HostBackend::copy(Tensor to, Tensor from) {
  ensure(to.dtype() == from.dtype(), "a copy keeps its type");
  convert_on_host(to.reshaped(1, to.size()), from.reshaped(1, from.size()));
  return {};
}

}  // namespace longtune
