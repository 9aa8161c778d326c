#include "core/dtype.h"

#include <array>

namespace longtune {

std::string_view name_of(DType dtype) {
  static constexpr std::array<std::string_view, 6> names{"float64", "float32", "bfloat16",
                                                         "float16", "int32",   "uint8"};
  return names.at(static_cast<size_t>(dtype));
}

}  // namespace longtune
