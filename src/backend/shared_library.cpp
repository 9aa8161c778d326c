#include "backend/shared_library.h"

#include <dlfcn.h>

#include "core/error.h"

namespace longtune {

SharedLibrary::SharedLibrary(std::string name)
    : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_NOW)) {
  if (!is_open()) failure_ = dlerror();
}

bool SharedLibrary::has(const char* function) const {
  return is_open() && dlsym(handle_, function) != nullptr;
}

void* SharedLibrary::symbol(const char* name) const {
  if (!is_open()) fail(Failure::machine, "Cannot load {}: {}.", name_, failure_);
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(Failure::machine, "{} has no function {}. Update it.", name_, name);
  return address;
}

}  // namespace longtune
