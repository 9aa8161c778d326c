#pragma once

#include <cstdint>

namespace longtune {

// Which values dropout keeps: the definition that every back end follows bit for bit. It uses
// 32-bit operations alone, which vector units and GPUs have.
struct Dropout {
  static constexpr uint32_t first_multiplier = 0x7FEB352DU;
  static constexpr uint32_t second_multiplier = 0x846CA68BU;
  static constexpr uint32_t column_step = 0x9E3779B9U;

  double probability = 0;     // of being dropped; below 1
  uint32_t key = 0;           // from the seed, the step and the module
  uint32_t first_column = 0;  // where a rank's columns begin among all

  static constexpr uint32_t scramble(uint32_t bits) {
    bits = (bits ^ (bits >> 16U)) * first_multiplier;
    bits = (bits ^ (bits >> 15U)) * second_multiplier;
    return bits ^ (bits >> 16U);
  }

  constexpr uint32_t threshold() const { return static_cast<uint32_t>(probability * 0x1p32); }

  constexpr uint32_t token_key(uint32_t sample, uint32_t position) const {
    return scramble(scramble(key ^ sample) ^ position) + first_column * column_step;
  }

  constexpr bool keeps(uint32_t token_key, uint32_t column) const {
    return scramble(token_key + column * column_step) >= threshold();
  }
};

}  // namespace longtune
