#include "core/tensor.h"

#include <cstring>

#include "core/error.h"

namespace longtune {
namespace {

bool within(Span span, int64_t extent) {
  return span.begin >= 0 && span.begin <= span.end && span.end <= extent;
}

template <typename Read>
void write_row(DType dtype, void* out, int64_t count, Read read) {
  const auto write = [&](auto* values, auto narrow) {
    for (int64_t i = 0; i < count; ++i) values[i] = narrow(read(i));
  };
  if (dtype == DType::float64) {
    write(static_cast<double*>(out), [](auto value) { return static_cast<double>(value); });
  } else if (dtype == DType::float32) {
    write(static_cast<float*>(out), [](auto value) { return static_cast<float>(value); });
  } else {
    ensure(dtype == DType::bfloat16, "a conversion ends in float64, float32 or bfloat16");
    write(static_cast<uint16_t*>(out),
          [](auto value) { return to_bfloat16(static_cast<float>(value)); });
  }
}

void convert_row(DType to, void* out, DType from, const void* in, int64_t count) {
  const auto* halves = static_cast<const uint16_t*>(in);
  if (to == from) {
    std::memcpy(out, in, static_cast<size_t>(count * size_of(to)));
  } else if (from == DType::float64) {
    write_row(to, out, count, [&](int64_t i) { return static_cast<const double*>(in)[i]; });
  } else if (from == DType::float32) {
    write_row(to, out, count, [&](int64_t i) { return static_cast<const float*>(in)[i]; });
  } else if (from == DType::bfloat16) {
    write_row(to, out, count, [&](int64_t i) { return from_bfloat16(halves[i]); });
  } else {
    ensure(from == DType::float16, "a conversion starts from a floating-point type");
    write_row(to, out, count, [&](int64_t i) { return from_float16(halves[i]); });
  }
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

void convert_on_host(Tensor out, Tensor in) {
  ensure(out.rows() == in.rows() && out.columns() == in.columns(), "a copy keeps its shape");
  if (out.empty()) return;
  if (out.contiguous() && in.contiguous()) {
    convert_row(out.dtype(), out.data(), in.dtype(), in.data(), in.size());
    return;
  }
  for (int64_t row = 0; row < in.rows(); ++row) {
    convert_row(out.dtype(), out.row(row), in.dtype(), in.row(row), in.columns());
  }
}

}  // namespace longtune
