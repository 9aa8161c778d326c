#pragma once

#include <exception>

#include "backend/backend.h"
#include "core/file.h"

namespace longtune {

// The file behind a rank's disk arena, in which an address is an offset. Its transfers are tasks of
// the back end, so they keep their place among its copies.
class Disk {
 public:
  // Allocates the whole file at once. `staging` is host memory that the device's bytes pass
  // through.
  Disk(Backend& backend, const Path& folder, int64_t bytes, Tensor staging);

  // As Backend::copy, with one side on the disk.
  Event copy(Tensor to, Tensor from);

  // Throws the first failure of any transfer. Call it only when no transfer is in flight.
  void check();

 private:
  Event transfer(Tensor to, Tensor from);

  Backend& backend_;
  File file_;
  Tensor staging_;
  std::exception_ptr failure_;
};

}  // namespace longtune
