#include "backend/trial/trial.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "core/random.h"

namespace longtune {
namespace {

// Reading past an input spreads NaN. Adding to NaN would not show, so outputs have a number.
constexpr double input_guard = NAN;
constexpr double output_guard = 48;
constexpr double index_guard = INT32_MAX;

// Truncates, which is enough to make test values.
uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value * 0x1p-112F);
  return static_cast<uint16_t>(((bits >> 16U) & 0x8000U) | ((bits >> 13U) & 0x7FFFU));
}

void set(Tensor tensor, int64_t row, int64_t column, double value) {
  const auto single = static_cast<float>(value);
  if (tensor.dtype() == DType::float64) {
    tensor.row<double>(row)[column] = value;
  } else if (tensor.dtype() == DType::float32) {
    tensor.row<float>(row)[column] = single;
  } else if (tensor.dtype() == DType::int32) {
    tensor.row<int32_t>(row)[column] = static_cast<int32_t>(value);
  } else if (tensor.dtype() == DType::byte) {
    tensor.row<uint8_t>(row)[column] = static_cast<uint8_t>(value);
  } else {
    tensor.row<uint16_t>(row)[column] =
        tensor.dtype() == DType::bfloat16 ? to_bfloat16(single) : to_float16(single);
  }
}

double get(Tensor tensor, int64_t row, int64_t column) {
  if (tensor.dtype() == DType::float64) return tensor.row<double>(row)[column];
  if (tensor.dtype() == DType::float32) return tensor.row<float>(row)[column];
  if (tensor.dtype() == DType::int32) return tensor.row<int32_t>(row)[column];
  if (tensor.dtype() == DType::byte) return tensor.row<uint8_t>(row)[column];
  const uint16_t bits = tensor.row<uint16_t>(row)[column];
  return tensor.dtype() == DType::bfloat16 ? from_bfloat16(bits) : from_float16(bits);
}

bool within_tolerance(double actual, double expected, DType dtype, Sum sum) {
  if (sum.terms != exact.terms && std::isfinite(expected)) {
    return std::abs(actual - expected) <= tolerance(expected, dtype, sum);
  }
  return actual == stored_as(dtype, expected) || (std::isnan(actual) && std::isnan(expected));
}

}  // namespace

Values constant(double value) {
  return [value](int64_t /*row*/, int64_t /*column*/) { return value; };
}

double stored_as(DType dtype, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::bfloat16) return from_bfloat16(to_bfloat16(single));
  if (dtype == DType::float16) return from_float16(to_float16(single));
  return dtype == DType::float32 ? single : value;
}

Values Trial::random(double low, double high) {
  return [low, high, key = derive(0, ++draws_)](int64_t row, int64_t column) {
    return low + (high - low) * uniform(derive(derive(key, row), column));
  };
}

Tensor Trial::input(DType dtype, Extent shape, const Values& values) {
  return make(dtype, shape, exact, values ? values : random(), input_guard);
}

Tensor Trial::indices(int64_t rows, const std::function<int64_t(int64_t)>& index) {
  const auto values = [&](int64_t row, int64_t /*column*/) {
    return static_cast<double>(index(row));
  };
  return make(DType::int32, {rows, 1}, exact, values, index_guard);
}

Tensor Trial::output(DType dtype, Extent shape, Sum sum) {
  return updated(dtype, shape, sum, constant(NAN));
}

Tensor Trial::updated(DType dtype, Extent shape, Sum sum, const Values& values) {
  return make(dtype, shape, sum, values ? values : random(), output_guard);
}

Tensor Trial::destination(DType dtype, Extent shape, Sum sum, Write write) {
  return write == Write::add ? updated(dtype, shape, sum) : output(dtype, shape, sum);
}

Tensor Trial::scratch(int64_t values) {
  constexpr int64_t margin = 256;
  const int64_t all = values + 2 * margin;
  scratch_.push_back(backend_.allocate(Space::device, all * size_of(DType::float32)));
  const Tensor frame{Space::device, scratch_.back().address, DType::float32, 1, all};
  const Tensor inside = frame.slice_columns(Span{0, values}.shifted(margin));
  kernels().fill(frame, output_guard);
  if (!inside.empty()) kernels().fill(inside, NAN);
  for (const Span guard : {Span{0, margin}, Span{all - margin, all}})
    scratch_guards_.emplace_back(output(DType::float32, {1, margin}, exact),
                                 frame.slice_columns(guard));
  return inside;
}

std::vector<Trial::Result> Trial::results() {
  for (const auto& [result, guard] : scratch_guards_) kernels().convert(result, guard);
  for (const Buffer& buffer : buffers_) backend_.wait(backend_.copy(buffer.host, buffer.device));
  backend_.finish();
  std::vector<Result> results;
  results.reserve(buffers_.size());
  for (const Buffer& buffer : buffers_) results.push_back(read(buffer));
  return results;
}

bool Trial::Buffer::inside(int64_t row, int64_t column) const {
  return row >= rows.begin && row < rows.end && column >= columns.begin && column < columns.end;
}

Tensor Trial::make(DType dtype, Extent shape, Sum sum, const Values& values, double guard) {
  const int64_t margin = form_ == Form::strided ? 3 : 0;
  const Extent frame{shape.rows + 2, shape.columns + 2 * margin};
  const bool is_integer = dtype == DType::int32 || dtype == DType::byte;
  const DType held = form_ == Form::reference && !is_integer ? DType::float64 : dtype;
  const int64_t bytes = frame.rows * frame.columns * size_of(held);

  Buffer& buffer = buffers_.emplace_back(Buffer{
      .dtype = dtype,
      .sum = sum,
      .guard = guard,
      .rows = Span{0, shape.rows}.shifted(1),
      .columns = Span{0, shape.columns}.shifted(margin),
      .host_memory = backend_.allocate(Space::host, bytes),
      .device_memory = backend_.allocate(Space::device, bytes),
  });
  buffer.host = {Space::host, buffer.host_memory.address, held, frame.rows, frame.columns};
  buffer.device = {Space::device, buffer.device_memory.address, held, frame.rows, frame.columns};
  for (int64_t row = 0; row < frame.rows; ++row) {
    for (int64_t column = 0; column < frame.columns; ++column) {
      const double value = buffer.inside(row, column) ? values(row - 1, column - margin) : guard;
      set(buffer.host, row, column, stored_as(dtype, value));
    }
  }
  backend_.wait(backend_.copy(buffer.device, buffer.host));
  return buffer.device.slice(buffer.rows).slice_columns(buffer.columns);
}

Trial::Result Trial::read(const Buffer& buffer) {
  Result result{buffer.dtype, {buffer.rows.size(), buffer.columns.size()}, buffer.sum};
  for (int64_t row = 0; row < buffer.host.rows(); ++row) {
    for (int64_t column = 0; column < buffer.host.columns(); ++column) {
      const double value = get(buffer.host, row, column);
      if (buffer.inside(row, column)) {
        result.values.push_back(value);
      } else if (std::isnan(buffer.guard) ? !std::isnan(value) : value != buffer.guard) {
        result.guards_intact = false;
      }
    }
  }
  return result;
}

Results run_case(Backend& backend, Trial::Form form, const Case& run) {
  Trial trial{backend, form};
  run(trial);
  return trial.results();
}

std::string first_fault(const Results& results, const Results& reference) {
  for (size_t tensor = 0; tensor < reference.size(); ++tensor) {
    const Trial::Result& expected = reference[tensor];
    const auto [rows, columns] = expected.shape;
    const std::string name =
        fmt::format("tensor {}, {} [{}, {}],", tensor, name_of(expected.dtype), rows, columns);
    if (!results[tensor].guards_intact) return name + " has its surroundings overwritten";
    for (int64_t index = 0; index < rows * columns; ++index) {
      const double actual = results[tensor].values[index];
      if (within_tolerance(actual, expected.values[index], expected.dtype, expected.sum)) continue;
      return fmt::format("{} has {} at [{}, {}] where the reference has {}", name, actual,
                         index / columns, index % columns, expected.values[index]);
    }
  }
  return {};
}

Memory lend_workspace(Backend& backend) {
  const int64_t bytes = backend.traits().workspace_bytes;
  Memory memory = backend.allocate(Space::device, bytes);
  const Memory staging = backend.allocate(Space::host, bytes);
  const Tensor workspace{Space::device, memory.address, DType::byte, 1, bytes};
  const Tensor ones{Space::host, staging.address, DType::byte, 1, bytes};
  std::memset(ones.data(), 0xFF, bytes);  // NaN in every type
  backend.wait(backend.copy(workspace, ones));
  backend.finish();
  backend.set_workspace(workspace);
  return memory;
}

}  // namespace longtune
