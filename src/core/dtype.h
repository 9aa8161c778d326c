#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace longtune {

// float8 is E4M3, and only files hold it.
enum class DType { float64, float32, bfloat16, float16, int32, byte, float8 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::float64:
      return 8;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::bfloat16:
    case DType::float16:
      return 2;
    case DType::byte:
    case DType::float8:
      break;
  }
  return 1;
}

// Whether it is a type that plain weights have.
constexpr bool is_floating(DType dtype) { return dtype <= DType::float16; }

// The name that PyTorch and config.json use.
constexpr std::string_view name_of(DType dtype) {
  constexpr std::array names{"float64", "float32", "bfloat16",     "float16",
                             "int32",   "uint8",   "float8_e4m3fn"};
  return names.at(static_cast<size_t>(dtype));
}

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16U); }

// Rounds to nearest even. NaN stays NaN.
inline uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16U) & 1U);
  return static_cast<uint16_t>((is_nan ? bits | 0x00400000U : rounded) >> 16U);
}

// Exact, for subnormals, infinities and NaN too.
inline float from_float16(uint16_t bits) {
  const uint32_t sign = (uint32_t{bits} & 0x8000U) << 16U;
  const uint32_t magnitude = (uint32_t{bits} & 0x7FFFU) << 13U;
  const bool finite = (bits & 0x7C00U) != 0x7C00U;
  const auto rebiased = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F);
  return std::bit_cast<float>(sign | (finite ? rebiased : magnitude | 0x7F800000U));
}

}  // namespace longtune
