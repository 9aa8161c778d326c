#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/span.h"

namespace longtune {

// Whose memory an address belongs to. Only kernels and copies may touch device memory, and only
// copies may touch the disk.
enum class Space { device, host, disk };

// A view of a matrix whose rows are `stride` elements apart. It owns nothing. The address is a
// number, because on a GPU or in a rehearsal the host cannot dereference it.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Space space, uintptr_t address, DType dtype, int64_t rows, int64_t columns)
      : address_(address),
        rows_(rows),
        columns_(columns),
        stride_(columns),
        dtype_(dtype),
        space_(space) {}

  static Tensor on_host(const void* data, DType dtype, int64_t rows, int64_t columns) {
    return {Space::host, reinterpret_cast<uintptr_t>(data), dtype, rows, columns};
  }

  Space space() const { return space_; }
  uintptr_t address() const { return address_; }
  DType dtype() const { return dtype_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t stride() const { return stride_; }
  int64_t size() const { return rows_ * columns_; }
  int64_t bytes() const { return size() * size_of(dtype_); }
  bool empty() const { return size() == 0; }
  bool contiguous() const { return stride_ == columns_ || rows_ <= 1; }

  Tensor slice(Span rows) const;
  Tensor first(int64_t rows) const { return slice({0, rows}); }
  Tensor last(int64_t rows) const { return slice({rows_ - rows, rows_}); }
  Tensor slice_columns(Span columns) const;
  // The same elements in another shape. The view must be contiguous.
  Tensor reshaped(int64_t rows, int64_t columns) const;
  Tensor flat() const { return reshaped(empty() ? 0 : 1, size()); }
  // The same bits as another type of equal size.
  Tensor as(DType dtype) const;
  // The bytes of a contiguous view as one column of values of any type.
  Tensor bytes_as(DType dtype) const;

  template <typename T = void>
  T* row(int64_t index) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the one place where an address becomes a pointer
    return reinterpret_cast<T*>(address_of(index, 0));
  }
  template <typename T = void>
  T* data() const {
    return row<T>(0);
  }

 private:
  uintptr_t address_of(int64_t row, int64_t column) const {
    return address_ + static_cast<uintptr_t>((row * stride_ + column) * size_of(dtype_));
  }

  uintptr_t address_ = 0;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t stride_ = 0;
  DType dtype_ = DType::float32;
  Space space_ = Space::device;
};

// Copies between equally shaped tensors that the host can address, converting between the
// floating-point types. Nothing converts to float16.
void convert_on_host(Tensor out, Tensor in);

}  // namespace longtune
