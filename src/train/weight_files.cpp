#include "train/weight_files.h"

#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/random.h"
#include "format/families/family.h"
#include "model/weight_check.h"
#include "parallel/host_collectives.h"

namespace longtune {
namespace {

// What a rank stores of one weight of one stage, or of one of its moments.
struct Place {
  std::string name;  // in a file
  Shape shape;       // in a file, which may have less than the weight has room for
  const Weight* weight;
  int64_t first;                   // among the values of the rank's share
  std::vector<Tensor> homes = {};  // of every copy, the most exact first

  bool is_stored() const { return values_in(shape) > 0; }
  bool is_padded() const { return shape != weight->shape; }
};

Place place_of(const ModelStage& stage, const Weight& weight, int64_t first) {
  return {.name = stage.stored_name(weight),
          .shape = stage.stored_shape(weight),
          .weight = &weight,
          .first = first};
}

// Calls `visit(place without homes, its rows in a store)` for each trained weight of each stage.
template <typename Visit>
void each_trained(const WeightBank& bank, Visit visit) {
  for (int64_t index = 0; index < std::ssize(bank.stages()); ++index) {
    const ModelStage& stage = bank.stages()[index];
    for (const Weight& weight : stage.weights()) {
      if (!weight.trained) continue;
      const WeightBank::Held held = bank.held(index, weight);
      visit(place_of(stage, weight, held.first), held.rows);
    }
  }
}

void add_frozen_places(std::vector<Place>& places, WeightBank& bank) {
  for (int64_t index = 0; index < std::ssize(bank.stages()); ++index) {
    const ModelStage& stage = bank.stages()[index];
    for (const Weight& weight : stage.weights()) {
      if (weight.trained) continue;
      const FrozenWeights::Held held = bank.frozen().held(index, weight);
      places.emplace_back(place_of(stage, weight, held.first)).homes = {held.home};
    }
  }
}

std::vector<Place> weight_places(ModelWeights& weights) {
  std::vector<Place> places;
  for (WeightBank* bank : weights.banks()) {
    add_frozen_places(places, *bank);
    each_trained(*bank, [&](Place place, Span rows) {
      place.homes.push_back(bank->masters().at_home(rows));
      if (bank->has_masters()) place.homes.push_back(bank->trained().at_home(rows));
      places.push_back(std::move(place));
    });
  }
  return places;
}

std::vector<Place> moment_places(Optimizer& optimizer) {
  std::vector<Place> places;
  for (BankOptimizer& bank_optimizer : optimizer.banks()) {
    each_trained(bank_optimizer.bank(), [&](const Place& place, Span rows) {
      for (const auto& [moment, store] : bank_optimizer.moments()) {
        if (store->empty()) continue;
        places.push_back(place);
        places.back().name = fmt::format("{}.{}", place.name, moment);
        places.back().homes = {store->at_home(rows)};
      }
    });
  }
  return places;
}

// Calls `body(buffer, piece, its first element)` for each piece of `tensor` that fits the buffer.
template <typename Body>
void through_buffer(Device& device, Tensor tensor, DType dtype, Body body) {
  if (!device.holds_data()) return;
  const Tensor buffer = device.file_buffer(dtype);
  const Span all{0, tensor.size()};
  for (const Span span : Parts{all, buffer.size()}) {
    body(buffer.slice_columns({0, span.size()}), tensor.flat().slice_columns(span), span.begin);
  }
}

// `buffer` stands for a place's values from `offset` on. Calls `body(run, its first element in the
// file's tensor)` for each run of it that is unbroken there.
template <typename Body>
void each_unbroken_run(const Place& place, Tensor buffer, int64_t offset, Body body) {
  const Weight& weight = *place.weight;
  const int64_t stored_columns = place.shape.back();
  const bool breaks = weight.columns() < stored_columns || place.is_padded();
  for (int64_t done = 0; done < buffer.size();) {
    const int64_t at = place.first + offset + done;
    const int64_t row = weight.own_rows.begin + at / weight.columns();
    const int64_t column = weight.own_columns.begin + at % weight.columns();
    int64_t count = buffer.size() - done;
    if (breaks) count = std::min(count, weight.own_columns.end - column);
    const int64_t stored = breaks ? std::min(count, stored_columns - column) : count;
    if (stored > 0 && row < rows_in(place.shape))
      body(buffer.slice_columns({done, done + stored}), row * stored_columns + column);
    done += count;
  }
}

// `source(run, first)` fills a host tensor with the file's elements from `first` on.
template <typename Source>
void fill_place(Device& device, const Place& place, DType dtype, Source source) {
  for (const Tensor& home : place.homes) {
    through_buffer(device, home, dtype, [&](Tensor buffer, Tensor piece, int64_t offset) {
      if (place.is_padded()) std::memset(buffer.data(), 0, static_cast<size_t>(buffer.bytes()));
      each_unbroken_run(place, buffer, offset, source);
      device.upload(piece, buffer);
    });
  }
}

void read_place(Device& device, const Place& place, const StoredModel& files) {
  if (!place.is_stored()) return fill_place(device, place, DType::float32, [](Tensor, int64_t) {});
  const StoredWeight stored = files.at(place.name, place.shape);
  fill_place(device, place, stored.dtype(),
             [&](Tensor run, int64_t first) { stored.read(run, first); });
}

// An update can overflow although its gradient was finite.
void insist_on_finite(Tensor values, const std::string& name) {
  constexpr uint16_t exponent = 0x7F80;  // in the top half of a float32, which is a bfloat16
  const int64_t halves = size_of(values.dtype()) / 2;
  bool finite = true;
  for (int64_t at = 0; at < values.size(); ++at) {
    uint16_t top = 0;
    std::memcpy(&top, values.data<uint16_t>() + (at + 1) * halves - 1, sizeof top);
    finite &= (top & exponent) != exponent;
  }
  if (!finite)
    fail(Failure::run,
         "{} is no longer finite, and nothing of this step is saved. Lower --learning_rate.", name);
}

void write_place(Device& device, const Place& place, const StoredTensors& file) {
  const StoredTensor& stored = file.at(place.name, place.shape);
  const auto write = [&](Tensor run, int64_t first) { stored.write(run, first); };
  through_buffer(device, place.homes[0], stored.dtype,
                 [&](Tensor buffer, Tensor piece, int64_t at) {
                   device.download(buffer, piece);
                   insist_on_finite(buffer, place.name);
                   each_unbroken_run(place, buffer, at, write);
                 });
}

// Each rank writes its own values into the one file. Hosts take turns, since a network file system
// need not merge what two of them write to one page.
void save(const ModelWeights& weights, std::vector<Place> places, const Path& path, DType dtype,
          const StoredModel* carried_from = nullptr) {
  std::erase_if(places,
                [](const Place& place) { return !place.weight->trained || !place.is_stored(); });
  std::vector<StoredTensor> entries;
  entries.reserve(places.size());
  for (const Place& place : places) entries.push_back({place.name, dtype, place.shape});
  std::vector<StoredTensor> carried;
  if (carried_from != nullptr)
    carried = carried_tensors(weights.model(), carried_from->tensors, dtype);
  entries.insert(entries.end(), carried.begin(), carried.end());
  const HostCollectives collectives{weights.device().network()};
  collectives.host_by_host([&] {
    const StoredTensors file =
        path.filename() == model_file
            ? weights.model().config.family->create_file(draft_of(path), entries)
            : StoredTensors::create(draft_of(path), entries);
    for (const Place& place : places) {
      if (!place.weight->is_split() && weights.model().partition.tensor.index > 0) continue;
      write_place(weights.device(), place, file);
    }
    for (const StoredTensor& entry : carried) {
      if (!collectives.leads()) break;
      StoredWeight{carried_from->tensors.at(entry.name, entry.shape)}.copy_to(
          file.at(entry.name, entry.shape));
    }
    File{draft_of(path), File::Mode::append}.sync();
  });
  collectives.lead([&] { publish(path); });
}

void load(ModelWeights& weights, const StoredModel& files, bool of_model) {
  for (const Place& place : weight_places(weights)) {
    if ((place.weight->origin == Origin::model) == of_model)
      read_place(weights.device(), place, files);
  }
}

}  // namespace

void load_model(ModelWeights& weights, const StoredModel& files) { load(weights, files, true); }

void load_adapter(ModelWeights& weights, const StoredTensors& file) {
  load(weights, {file}, false);
}

void start_adapter(ModelWeights& weights, uint64_t seed) {
  for (const Place& place : weight_places(weights)) {
    const Weight& weight = *place.weight;
    if (weight.origin == Origin::model) continue;
    const double bound =
        weight.origin == Origin::lora_down ? 1 / std::sqrt(weight.shape.back()) : 0;
    const uint64_t key = derive(seed, place.name);
    fill_place(weights.device(), place, DType::float32, [&](Tensor run, int64_t first) {
      for (int64_t index = 0; index < run.size(); ++index) {
        const double unit = uniform(derive(key, static_cast<uint64_t>(first + index)));
        run.data<float>()[index] = static_cast<float>(2 * bound * unit - bound);
      }
    });
  }
}

void load_moments(Optimizer& optimizer, const StoredTensors& file) {
  const StoredModel moments{file};
  for (const Place& place : moment_places(optimizer))
    read_place(optimizer.weights().device(), place, moments);
}

StoredModel set_carried_aside(const ModelWeights& weights, const StoredModel& files,
                              const Path& folder) {
  if (weights.model().lora || !HostCollectives{weights.device().network()}.leads()) return files;
  std::set<std::string> names;
  for (const StoredTensor& entry : carried_tensors(weights.model(), files.tensors, DType::float32))
    names.insert(entry.name);
  if (names.empty()) return files;
  const auto aside = std::make_shared<const File>(nearest_existing(folder), File::Mode::scratch);
  int64_t end = 0;
  return {files.tensors.changed([&](StoredTensor& tensor) {
    if (!names.contains(tensor.name)) return true;
    const StoredWeight original{tensor};
    tensor.file = aside;
    tensor.offset = std::exchange(end, end + tensor.size() * size_of(tensor.dtype));
    original.copy_to(tensor);
    return true;
  })};
}

void save_trained(ModelWeights& weights, const Path& path, DType dtype,
                  const StoredModel& started) {
  save(weights, weight_places(weights), path, dtype, weights.model().lora ? nullptr : &started);
}

void save_moments(Optimizer& optimizer, const Path& path) {
  save(optimizer.weights(), moment_places(optimizer), path, DType::float32);
}

}  // namespace longtune
