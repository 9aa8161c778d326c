#pragma once

#include "backend/kernels.h"

namespace longtune {

// A way to store a matrix that kernels cannot read as it is, such as 4-bit codes with their scales.
class Quantization {
 public:
  virtual ~Quantization() = default;
  virtual int64_t bytes_for(int64_t rows, int64_t columns) const = 0;
  // Both tensors are on the device. `bytes` is [bytes_for(values.rows(), values.columns()), 1].
  virtual void dequantize(Kernels& kernels, Tensor values, Tensor bytes) const = 0;
};

// How a frozen weight lies in memory. Stores and shards move its bytes and never look inside.
struct StorageFormat {
  DType dtype;                                 // of the values that kernels read
  const Quantization* quantization = nullptr;  // null if the bytes are those values

  int64_t bytes_for(int64_t rows, int64_t columns) const {
    return quantization != nullptr ? quantization->bytes_for(rows, columns)
                                   : rows * columns * size_of(dtype);
  }
};

}  // namespace longtune
