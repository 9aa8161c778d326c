#include "format/replaced_weights.h"

#include <algorithm>
#include <cmath>

namespace longtune {
namespace {

using Row = std::vector<float>;

std::string name_of_part(const Lora& lora, std::string_view module, std::string_view part) {
  return name_in_adapter(module, lora.on_bare_model).append(".").append(part);
}

// PEFT wraps an end that has trained rows.
std::string name_of_matrix(const Lora& lora, std::string_view module) {
  const bool is_wrapped = !lora.beside.tokens_of(module).empty();
  return name_of_part(lora, module, is_wrapped ? "token_adapter.base_layer.weight" : "weight");
}

const StoredTensor* find(const StoredTensors& tensors, const std::string& name) {
  const auto found = tensors.all().find(name);
  return found == tensors.all().end() ? nullptr : &found->second;
}

bool is_frozen_end(const Lora& lora, std::string_view tensor) {
  return std::ranges::any_of(std::array{embedding_name, head_name}, [&](std::string_view end) {
    return lora.beside.holder_of(end) == end && !lora.beside.whole.contains(end) &&
           tensor == name_of_matrix(lora, end);
  });
}

Row row_of(const StoredTensor& matrix, int64_t row) {
  return matrix.floats(Span{0, matrix.size()}.part(row, matrix.shape.back()));
}

float rounded_to(DType dtype, float value) {
  if (dtype == DType::bfloat16) return from_bfloat16(to_bfloat16(value));
  if (dtype != DType::float16 || !std::isnormal(value)) return value;
  const int last_bit = std::max(std::ilogb(value), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_bit)), last_bit);
}

// It is rounded to the matrix's type, so every type that holds the matrix holds it too.
Row mean_row(const StoredTensor& matrix) {
  std::vector<double> sums(static_cast<size_t>(matrix.shape.back()));
  for (int64_t row = 0; row < matrix.shape.front(); ++row)
    std::ranges::transform(sums, row_of(matrix, row), sums.begin(), std::plus<>{});
  Row mean(sums.size());
  std::ranges::transform(sums, mean.begin(), [&](double sum) {
    return rounded_to(matrix.dtype,
                      static_cast<float>(sum / static_cast<double>(matrix.shape.front())));
  });
  return mean;
}

struct ReplacedWeight {
  StoredTensor base;
  std::map<int64_t, Row> rows = {};
  Row grown_row = {};

  void operator()(Tensor into, int64_t first) const {
    const int64_t width = base.shape.back();
    const Span wanted = Span{0, into.size()}.shifted(first);
    const Span stored = wanted.overlap({0, base.size()});
    if (!stored.empty())
      read_as_floats(into.flat().slice_columns(stored.shifted(-first)), base, first);
    for (int64_t row = first / width; row * width < wanted.end; ++row) {
      const auto own = rows.find(row);
      if (own == rows.end() && row * width < base.size()) continue;
      const Row& values = own == rows.end() ? grown_row : own->second;
      const Span part = wanted.overlap(Span{0, width}.shifted(row * width));
      std::copy_n(values.begin() + (part.begin - row * width), part.size(),
                  into.data<float>() + (part.begin - first));
    }
  }
};

}  // namespace

const StoredTensor* whole_module_in(const StoredAdapter& adapter, std::string_view module) {
  return find(adapter.tensors, name_of_matrix(adapter.lora, adapter.lora.beside.holder_of(module)));
}

std::optional<StoredAdapter> frozen_ends_of(const StoredAdapter& adapter) {
  StoredTensors ends = adapter.tensors.changed(
      [&](const StoredTensor& tensor) { return is_frozen_end(adapter.lora, tensor.name); });
  if (ends.all().empty()) return {};
  return StoredAdapter{.lora = adapter.lora, .tensors = std::move(ends), .is_saved_again = true};
}

bool is_never_trained(const Lora& lora, std::string_view tensor) {
  const auto is_second_copy = [&](std::string_view end) {
    if (lora.beside.holder_of(end) != end) return belongs_to(tensor, end, lora.on_bare_model);
    return lora.beside.whole.contains(end) &&
           (tensor == name_of_part(lora, end, "original_module.weight") ||
            tensor == name_of_part(lora, end, "modules_to_save.weight"));
  };
  return is_frozen_end(lora, tensor) || is_second_copy(embedding_name) || is_second_copy(head_name);
}

FloatReader replaced_weight(const StoredModel& model, const std::string& name, const Shape& shape) {
  const std::string_view module = module_of(name);
  const bool is_end = module == embedding_name || module == head_name;
  const StoredTensor* own = find(model.tensors, name);
  if (own == nullptr || own->carried || (!is_end && shape.size() > 1)) return {};
  ReplacedWeight weight{*own};
  bool is_replaced = is_end && own->shape != shape;
  for (const StoredAdapter& adapter : model.merged) {
    const std::string_view holder = adapter.lora.beside.holder_of(module);
    if (const StoredTensor* whole = whole_module_in(adapter, module)) {
      weight = {*whole};
      is_replaced = true;
    }
    const StoredTensor* rows =
        find(adapter.tensors, name_of_part(adapter.lora, holder, trained_rows_name));
    if (rows == nullptr) continue;
    int64_t row = 0;
    for (const int32_t token : adapter.lora.beside.tokens_of(module))
      weight.rows[token] = row_of(*rows, row++);
    is_replaced = true;
  }
  if (!is_replaced) return {};
  if (weight.base.shape.front() < shape.front()) weight.grown_row = mean_row(weight.base);
  return weight;
}

}  // namespace longtune
