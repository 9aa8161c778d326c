#pragma once

#include <string>

namespace longtune {

// A library that is opened at run time, and stays loaded for the life of the process.
class SharedLibrary {
 public:
  // A path, or a name for the loader to look for.
  explicit SharedLibrary(std::string name);

  bool is_open() const { return handle_ != nullptr; }
  const std::string& why_not_open() const { return failure_; }

  bool has(const char* function) const;

  // Throws Failure::machine if the library or the function is missing.
  template <typename Signature>
  Signature* function(const char* name) const {
    return reinterpret_cast<Signature*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  std::string name_;
  void* handle_;
  std::string failure_;
};

}  // namespace longtune
