#pragma once

#include <array>
#include <string_view>

namespace longtune {

enum class Code { nf4, fp4, fp8 };
inline constexpr std::array<std::string_view, 2> four_bit_names{"nf4", "fp4"};

}  // namespace longtune
