#include "train/weight_files.h"

#include <cmath>
#include <set>

#include "core/convert.h"
#include "core/error.h"
#include "core/random.h"

namespace longtune {
namespace {

// One weight of one stage, in a trainer.
struct Place {
  Optimizer& optimizer;
  const Weight& weight;
  std::string name;
  Span rows;

  // Every copy of the weight's value.
  std::vector<Tensor> values() const {
    WeightBank& bank = optimizer.bank();
    if (!weight.trained) return {bank.frozen().at_home(rows)};
    if (!bank.has_masters()) return {bank.trained().at_home(rows)};
    return {bank.masters().at_home(rows), bank.trained().at_home(rows)};
  }
};

std::vector<Place> places_in(Trainer& trainer) {
  std::vector<Place> places;
  for (Optimizer& optimizer : trainer.optimizers()) {
    const WeightTable& table = optimizer.bank().table();
    for (int64_t stage = 0; stage < table.stages(); ++stage) {
      for (const Weight& weight : table.weights()) {
        places.push_back({optimizer, weight, table.stored_name(stage, weight),
                          optimizer.bank().rows_of(stage, weight)});
      }
    }
  }
  return places;
}

// A tensor as a file names it, and where it lives.
struct Saved {
  std::string name;
  Shape shape;
  Tensor home;
};

std::vector<Saved> moments_in(Trainer& trainer) {
  std::vector<Saved> moments;
  for (const Place& place : places_in(trainer)) {
    for (const auto& [name, store] : place.optimizer.moments()) {
      if (!place.weight.trained || store->empty()) continue;
      moments.push_back(
          {fmt::format("{}.{}", place.name, name), place.weight.shape, store->at_home(place.rows)});
    }
  }
  return moments;
}

void save(Device& device, const std::vector<Saved>& tensors, const Path& path, DType dtype) {
  std::vector<StoredTensor> entries;
  entries.reserve(tensors.size());
  for (const Saved& tensor : tensors) entries.push_back({tensor.name, dtype, tensor.shape});
  const StoredTensors file = StoredTensors::create(draft_of(path), std::move(entries));
  for (const Saved& tensor : tensors) {
    write_from(device, file.at(tensor.name, tensor.shape), tensor.home);
  }
  publish(path);
}

// Calls `body(buffer, piece, its first element)` for each piece of `tensor` that fits the buffer.
template <typename Body>
void through_buffer(Device& device, Tensor tensor, DType dtype, Body body) {
  if (!device.holds_data()) return;
  const Tensor buffer = device.file_buffer(dtype);
  const Span all{0, tensor.size()};
  for (int64_t part = 0; part < divide_up(all.size(), buffer.size()); ++part) {
    const Span span = all.part(part, buffer.size());
    body(buffer.slice_columns({0, span.size()}), tensor.reshaped(1, all.size()).slice_columns(span),
         span.begin);
  }
}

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
  for (int64_t part = 0; part < divide_up(a.size(), step); ++part) {
    const Span span = Span{0, a.size()}.part(part, step);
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

void load(Trainer& trainer, const StoredTensors& files, bool of_model) {
  for (const Place& place : places_in(trainer)) {
    if ((place.weight.origin == Origin::model) != of_model) continue;
    for (const Tensor& value : place.values()) {
      read_into(trainer.device(), value, files.at(place.name, place.weight.shape));
    }
  }
}

}  // namespace

void check_model(const Architecture& model, const StoredTensors& files) {
  const std::string head = fmt::format("{}.{}", head_name, model.embedding.name);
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

void load_model(Trainer& trainer, const StoredTensors& files) { load(trainer, files, true); }

void load_adapter(Trainer& trainer, const StoredTensors& file) { load(trainer, file, false); }

void start_adapter(Trainer& trainer, uint64_t seed) {
  for (const Place& place : places_in(trainer)) {
    const Weight& weight = place.weight;
    if (weight.origin == Origin::model) continue;
    const double bound = weight.origin == Origin::lora_down ? 1 / std::sqrt(weight.columns()) : 0;
    const uint64_t key = derive(seed, place.name);
    const auto draw = [&](Tensor buffer, Tensor piece, int64_t first) {
      for (int64_t index = 0; index < buffer.size(); ++index) {
        const double unit = uniform(derive(key, static_cast<uint64_t>(first + index)));
        buffer.data<float>()[index] = static_cast<float>(2 * bound * unit - bound);
      }
      trainer.device().upload(piece, buffer);
    };
    for (const Tensor& value : place.values()) {
      through_buffer(trainer.device(), value, DType::float32, draw);
    }
  }
}

void load_moments(Trainer& trainer, const StoredTensors& file) {
  for (const Saved& moment : moments_in(trainer)) {
    read_into(trainer.device(), moment.home, file.at(moment.name, moment.shape));
  }
}

void save_trained(Trainer& trainer, const Path& path, DType dtype) {
  std::vector<Saved> masters;
  for (const Place& place : places_in(trainer)) {
    if (place.weight.trained)
      masters.push_back({place.name, place.weight.shape, place.values()[0]});
  }
  save(trainer.device(), masters, path, dtype);
}

void save_moments(Trainer& trainer, const Path& path) {
  save(trainer.device(), moments_in(trainer), path, DType::float32);
}

void read_into(Device& device, Tensor to, const StoredTensor& from, int64_t first) {
  through_buffer(device, to, from.dtype, [&](Tensor buffer, Tensor piece, int64_t offset) {
    from.read(buffer, first + offset);
    device.upload(piece, buffer);
  });
}

void write_from(Device& device, const StoredTensor& to, Tensor from, int64_t first) {
  through_buffer(device, from, to.dtype, [&](Tensor buffer, Tensor piece, int64_t offset) {
    device.download(buffer, piece);
    to.write(buffer, first + offset);
  });
}

}  // namespace longtune
