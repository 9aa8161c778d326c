#pragma once

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace longtune::cpu {

// While this lives, its thread takes numbers below 1.2e-38 for zero. Whatever decays passes through
// them, and x86 processors take a hundred times as long over each. Arm's do not.
class WithoutSubnormals {
 public:
  WithoutSubnormals(const WithoutSubnormals&) = delete;
  WithoutSubnormals& operator=(const WithoutSubnormals&) = delete;

#ifdef __x86_64__
  WithoutSubnormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~WithoutSubnormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
#else
  WithoutSubnormals() = default;
#endif
};

}  // namespace longtune::cpu
