#pragma once

#include <list>

#include "stand_in/rules.h"

namespace longtune::stand_in {

// The driver's live objects of one kind. A handle is an object's address.
template <typename Object>
class Handles {
 public:
  template <typename Handle>
  void create(Handle* handle, Object object = {}) {
    *handle = reinterpret_cast<Handle>(&objects_.emplace_back(std::move(object)));
  }

  Object& at(const void* handle) { return *find(handle); }
  void destroy(const void* handle) { objects_.erase(find(handle)); }

  auto begin() { return objects_.begin(); }
  auto end() { return objects_.end(); }

 private:
  auto find(const void* handle) {
    auto object = objects_.begin();
    while (object != objects_.end() && &*object != handle) ++object;
    require(object != objects_.end(), "a handle is live and of the right kind");
    return object;
  }

  std::list<Object> objects_;
};

}  // namespace longtune::stand_in
