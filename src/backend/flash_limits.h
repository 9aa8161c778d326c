#pragma once

#include <cstdint>
#include <string>

namespace longtune {

// The most samples in one call of flash attention. Each adds 128 rows to the float32 sums that the
// backward pass allocates.
inline constexpr int64_t flash_samples_a_call = 32;

// The keys that the plain form of decoding copies at once.
inline constexpr int64_t plain_decode_keys = 512;

inline constexpr int oldest_capability = 80;  // for bfloat16 too

inline std::string too_old_text(const std::string& card, int capability) {
  return card + " is an sm" + std::to_string(capability) +
         " card. longtune needs bfloat16 and flash attention, which came with sm80 (A100, A40, RTX "
         "3090).";
}

}  // namespace longtune
