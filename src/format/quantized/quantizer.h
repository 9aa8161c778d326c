#pragma once

#include <functional>
#include <string>

#include "format/quantized/quantized_tensor.h"

namespace longtune {

// What --load_in_4bit does to a matrix. It gives bitsandbytes' codes.
struct FourBitRule {
  Code code = Code::nf4;
  bool quantizes_scales = false;  // "double quantization"

  Quantization format() const { return {.code = code, .block = 64}; }
  // The options that ask for it.
  std::string options() const;
  bool operator==(const FourBitRule&) const = default;
};

// Some of a matrix's values, which are counted row after row.
using ValueReader = std::function<std::vector<float>(Span values)>;

// `plain`, quantized as it is read. With quantized scales, this call reads all of it once.
StoredTensor quantized_view(const StoredTensor& plain, ValueReader read, FourBitRule rule);

}  // namespace longtune
