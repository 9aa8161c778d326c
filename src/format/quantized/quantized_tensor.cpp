#include "format/quantized/quantized_tensor.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace longtune {

std::span<const uint8_t> QuantizedRows::codes_in(int64_t row, Span columns) const {
  return std::span{codes}.subspan((row - rows.begin) * width + columns.begin, columns.size());
}

std::span<const float> QuantizedRows::scales_in(int64_t row, Span columns) const {
  const int64_t first = format.block_of(row, columns.begin, width);
  const int64_t last = format.block_of(row, columns.end - 1, width);
  return std::span{scales}.subspan(first - blocks().begin, last + 1 - first);
}

QuantizedRows QuantizedTensor::read(Span rows) const {
  QuantizedRows found{.format = format_, .width = shape_.back(), .rows = rows};
  fill(found);
  const std::span<const float> values = values_of_codes(format_.code);
  const bool has_bad_code =
      format_.code == Code::fp8 &&
      std::ranges::any_of(found.codes, [&](uint8_t code) { return std::isnan(values[code]); });
  if (has_bad_code ||
      !std::ranges::all_of(found.scales, [](float scale) { return std::isfinite(scale); })) {
    const StoredTensor first = parts().front();
    refuse("{}: {} has values that are not finite numbers. Download or copy the model again.",
           first.file->path().string(), first.name);
  }
  return found;
}

void QuantizedTensor::read_values(Tensor into, int64_t first_element) const {
  ensure(into.dtype() == DType::float32, "a quantized tensor's values are float32");
  const int64_t width = shape_.back();
  const Span wanted = Span{0, into.size()}.shifted(first_element);
  const QuantizedRows found = read({wanted.begin / width, divide_up(wanted.end, width)});
  const std::span<const float> values = values_of_codes(format_.code);
  auto* out = into.data<float>();
  for (int64_t at = wanted.begin; at < wanted.end;) {
    const int64_t row = at / width;
    const int64_t column = at % width;
    const int64_t count = std::min(
        {format_.block - format_.lead_of(row, column, width), width - column, wanted.end - at});
    const Span in_one_block{column, column + count};
    const float scale = found.scales_in(row, in_one_block).front();
    for (const uint8_t code : found.codes_in(row, in_one_block)) *out++ = values[code] * scale;
    at += count;
  }
}

StoredTensor view_of(std::shared_ptr<const QuantizedTensor> matrix) {
  const StoredTensor first = matrix->parts().front();
  return {.name = first.name,
          .dtype = DType::float32,
          .shape = matrix->shape(),
          .file = first.file,
          .quantized = std::move(matrix)};
}

}  // namespace longtune
