#pragma once

#include <cstdint>
#include <string_view>

namespace longtune {

// Random numbers here are pure functions of a key, so that they depend on neither the layout nor
// what was drawn before, and come out the same with every compiler and library.

// A new key from a key and a value (SplitMix64's output function).
constexpr uint64_t derive(uint64_t key, uint64_t value) {
  uint64_t bits = key + (value + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

constexpr uint64_t derive(uint64_t key, std::string_view name) {
  for (const char letter : name) key = derive(key, static_cast<unsigned char>(letter));
  return key;
}

// In [0, 1).
constexpr double uniform(uint64_t key) { return static_cast<double>(key >> 11U) * 0x1p-53; }

}  // namespace longtune
