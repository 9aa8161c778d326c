#include "core/tensor.h"

#include "core/error.h"

namespace longtune {
namespace {

bool within(Span span, int64_t extent) {
  return span.begin >= 0 && span.begin <= span.end && span.end <= extent;
}

}  // namespace

Tensor Tensor::slice(Span rows) const {
  ensure(within(rows, rows_), "a slice stays inside its tensor's rows");
  Tensor view = *this;
  view.address_ = address_of(rows.begin, 0);
  view.rows_ = rows.size();
  return view;
}

Tensor Tensor::slice_columns(Span columns) const {
  ensure(within(columns, columns_), "a slice stays inside its tensor's columns");
  Tensor view = *this;
  view.address_ = address_of(0, columns.begin);
  view.columns_ = columns.size();
  return view;
}

Tensor Tensor::reshaped(int64_t rows, int64_t columns) const {
  ensure(contiguous() && rows * columns == size(), "a reshape keeps every element in place");
  return {space_, address_, dtype_, rows, columns};
}

Tensor Tensor::bytes_as(DType dtype) const {
  ensure(contiguous() && bytes() % size_of(dtype) == 0, "the bytes make whole values");
  return {space_, address_, dtype, bytes() / size_of(dtype), 1};
}

Tensor Tensor::as(DType dtype) const {
  ensure(size_of(dtype) == size_of(dtype_), "a view's type keeps its size");
  Tensor view = *this;
  view.dtype_ = dtype;
  return view;
}

}  // namespace longtune
