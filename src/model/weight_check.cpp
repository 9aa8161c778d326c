#include "model/weight_check.h"

#include <set>

#include "core/convert.h"
#include "core/error.h"

namespace longtune {
namespace {

bool hold_equal_values(const StoredTensor& a, const StoredTensor& b) {
  constexpr int64_t step = 1 << 16;
  const auto read = [&](const StoredTensor& tensor, Span span) {
    std::vector<double> raw(step);
    std::vector<double> values(step);
    const Tensor stored = Tensor::on_host(raw.data(), tensor.dtype, 1, span.size());
    tensor.read(stored, span.begin);
    convert_on_host(Tensor::on_host(values.data(), DType::float64, 1, span.size()), stored);
    return values;
  };
  for (const Span span : Parts{{0, a.size()}, step}) {
    if (read(a, span) != read(b, span)) return false;
  }
  return true;
}

void check(const Architecture& model, const StoredTensors& files, bool of_model,
           std::set<std::string> expected) {
  model.each_weight([&](const WeightTable& table, int64_t stage, const Weight& weight) {
    if ((weight.origin == Origin::model) != of_model) return;
    expected.insert(files.at(table.stored_name(stage, weight), weight.shape).name);
  });
  for (const auto& [name, tensor] : files.all()) {
    if (expected.contains(name)) continue;
    refuse("{} holds {}, for which its config has no place.", tensor.file->path().string(), name);
  }
}

}  // namespace

std::string head_weight(const Architecture& model) {
  return fmt::format("{}.{}", head_name, model.embedding.name);
}

void check_model(const Architecture& model, const StoredTensors& files) {
  const std::string head = head_weight(model);
  check(model, files, true, {head});
  if (!model.config.tied_embeddings || !files.all().contains(head)) return;
  const Shape& shape = model.embedding.shape;
  const std::string embedding =
      model.vocabulary_table.stored_name(Architecture::embedding_stage, model.embedding);
  if (!hold_equal_values(files.at(head, shape), files.at(embedding, shape))) {
    refuse("{}: {} differs from {}, but the config ties them. Set tie_word_embeddings to false.",
           files.at(head, shape).file->path().string(), head, embedding);
  }
}

void check_adapter(const Architecture& model, const StoredTensors& file) {
  check(model, file, false, {});
}

}  // namespace longtune
