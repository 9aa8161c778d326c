#pragma once

// Compiles the file that HWY_TARGET_INCLUDE names once for each instruction set below, each time
// into a namespace of its own. Include it before any header that ends in -inl.h: those are read
// again for each set, which is what their odd include guards are for.
//
// All of these sets have vectors of a fixed size. The bit after HWY_NEON is NEON without AES, which
// Highway 1.0 has no name for.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | (HWY_NEON << 1) | HWY_EMU128 | HWY_SCALAR))

#include <hwy/foreach_target.h>
