#include "run/backends.h"

#include <dlfcn.h>

#include "backend/cpu/cpu_backend.h"
#include "core/error.h"
#include "plan/machine.h"

namespace longtune {
namespace {

int chosen_threads(const Options& options) {
  return static_cast<int>(options.optional_integer("threads").value_or(usable_threads()));
}

// The library stays loaded: PyTorch cannot be unloaded.
std::unique_ptr<Backend> open_torch_backend(const Path& path, int threads) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* make = library == nullptr ? nullptr : dlsym(library, "longtune_make_torch_backend");
  if (make == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
    fail(Failure::machine, "Cannot load the PyTorch back end: {}. Install longtune again.",
         dlerror());
  }
  return std::unique_ptr<Backend>{reinterpret_cast<Backend* (*)(int)>(make)(threads)};
}

}  // namespace

std::unique_ptr<Backend> open_backend(const Options& options, Front& front) {
  if (options.text("backend") == "torch") {
    return open_torch_backend(front.torch_library(), chosen_threads(options));
  }
  return make_cpu_backend(chosen_threads(options));
}

Hardware chosen_hardware(const Options& options, const Backend& backend) {
  Hardware hardware = this_cpu(chosen_threads(options), backend.traits());
  hardware.device_bytes = options.optional_integer("device_memory").value_or(hardware.device_bytes);
  hardware.host_bytes = options.optional_integer("host_memory").value_or(hardware.host_bytes);
  return hardware;
}

}  // namespace longtune
