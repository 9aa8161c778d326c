#pragma once

#include <ATen/Context.h>

namespace longtune {

// Sets how cuBLAS multiplies float32 factors, for as long as it lives, whatever the user has
// chosen. PyTorch has no argument for that, and reads the setting when a matmul is launched.
class Float32Products {
 public:
  explicit Float32Products(at::Float32Precision precision = at::Float32Precision::IEEE)
      : before_(current()) {
    set(precision);
  }
  // A value that was inherited from a more general setting stays inherited.
  ~Float32Products() {
    set(at::Float32Precision::NONE);
    if (current() != before_) set(before_);
  }
  Float32Products(const Float32Products&) = delete;
  Float32Products& operator=(const Float32Products&) = delete;

 private:
  static constexpr auto backend = at::Float32Backend::CUDA;
  static constexpr auto operation = at::Float32Op::MATMUL;

  static at::Float32Precision current() {
    return at::globalContext().float32Precision(backend, operation);
  }
  static void set(at::Float32Precision precision) {
    at::globalContext().setFloat32Precision(backend, operation, precision);
  }

  at::Float32Precision before_;
};

}  // namespace longtune
