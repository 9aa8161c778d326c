#include "train/weight_files.h"

#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/random.h"
#include "model/weight_check.h"

namespace longtune {
namespace {

// What a rank stores of one weight of one stage, or of one of its moments.
struct Place {
  std::string name;  // in a file
  const Weight* weight;
  int64_t first;              // among the values of the rank's share
  std::vector<Tensor> homes;  // of every copy, the most exact first
};

// Calls `visit(name, weight, what the rank holds of it)` for each weight of each stage.
template <typename Visit>
void each_held(const WeightBank& bank, Visit visit) {
  for (int64_t stage = 0; stage < bank.table().stages(); ++stage) {
    for (const Weight& weight : bank.table().weights()) {
      visit(bank.table().stored_name(stage, weight), weight, bank.held(stage, weight));
    }
  }
}

std::vector<Place> weight_places(Decoder& decoder) {
  std::vector<Place> places;
  for (WeightBank* bank : decoder.banks()) {
    each_held(*bank, [&](const std::string& name, const Weight& weight, WeightBank::Held held) {
      Store& exact = weight.trained ? bank->masters() : bank->frozen();
      places.push_back({name, &weight, held.first, {exact.at_home(held.rows)}});
      if (!weight.trained || !bank->has_masters()) return;
      places.back().homes.push_back(bank->trained().at_home(held.rows));
    });
  }
  return places;
}

std::vector<Place> moment_places(Trainer& trainer) {
  std::vector<Place> places;
  for (Optimizer& optimizer : trainer.optimizers()) {
    each_held(optimizer.bank(), [&](const std::string& name, const Weight& weight,
                                    WeightBank::Held held) {
      for (const auto& [moment, store] : optimizer.moments()) {
        if (!weight.trained || store->empty()) continue;
        places.push_back(
            {fmt::format("{}.{}", name, moment), &weight, held.first, {store->at_home(held.rows)}});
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

// `buffer` stands for a share's values from `first` on. Calls `body(run, its first element in the
// whole weight)` for each run of it that is unbroken there.
template <typename Body>
void each_unbroken_run(const Weight& weight, Tensor buffer, int64_t first, Body body) {
  const int64_t whole_columns = weight.shape.back();
  for (int64_t done = 0; done < buffer.size();) {
    const int64_t row = (first + done) / weight.columns();
    const int64_t column = (first + done) % weight.columns();
    int64_t count = buffer.size() - done;
    if (weight.columns() < whole_columns) count = std::min(count, weight.columns() - column);
    body(buffer.slice_columns({done, done + count}),
         (weight.own_rows.begin + row) * whole_columns + weight.own_columns.begin + column);
    done += count;
  }
}

// `source(run, first)` fills a host tensor with the whole weight's elements from `first` on.
template <typename Source>
void fill_place(Device& device, const Place& place, DType dtype, Source source) {
  for (const Tensor& home : place.homes) {
    through_buffer(device, home, dtype, [&](Tensor buffer, Tensor piece, int64_t offset) {
      each_unbroken_run(*place.weight, buffer, place.first + offset, source);
      device.upload(piece, buffer);
    });
  }
}

void read_place(Device& device, const Place& place, const StoredModel& files) {
  const StoredWeight stored = files.at(place.name, place.weight->shape);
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
  const StoredTensor& stored = file.at(place.name, place.weight->shape);
  const auto write = [&](Tensor run, int64_t first) { stored.write(run, first); };
  through_buffer(device, place.homes[0], stored.dtype,
                 [&](Tensor buffer, Tensor piece, int64_t at) {
                   device.download(buffer, piece);
                   insist_on_finite(buffer, place.name);
                   each_unbroken_run(*place.weight, buffer, place.first + at, write);
                 });
}

// Each rank writes its own values into the one file. Hosts take turns, since a network file system
// need not merge what two of them write to one page.
void save(Trainer& trainer, std::vector<Place> places, const Path& path, DType dtype,
          const StoredTensor* copied = nullptr) {
  std::erase_if(places, [](const Place& place) { return !place.weight->trained; });
  std::vector<StoredTensor> entries;
  entries.reserve(places.size());
  for (const Place& place : places) entries.push_back({place.name, dtype, place.weight->shape});
  if (copied != nullptr) entries.push_back({copied->name, dtype, copied->shape});
  trainer.team().host_by_host([&] {
    const StoredTensors file =
        path.filename() == model_file
            ? create_model_file(draft_of(path), trainer.decoder().model().config, entries)
            : StoredTensors::create(draft_of(path), entries);
    for (const Place& place : places) {
      if (place.weight->split == Split::none && trainer.groups().tensor.index > 0) continue;
      write_place(trainer.device(), place, file);
    }
    if (copied != nullptr && trainer.team().leads())
      StoredWeight{*copied}.copy_to(file.at(copied->name, copied->shape));
    File{draft_of(path), File::Mode::append}.sync();
  });
  trainer.team().lead([&] { publish(path); });
}

void load(Device& device, Decoder& decoder, const StoredModel& files, bool of_model) {
  for (const Place& place : weight_places(decoder)) {
    if ((place.weight->origin == Origin::model) == of_model) read_place(device, place, files);
  }
}

}  // namespace

void load_model(Device& device, Decoder& decoder, const StoredModel& files) {
  load(device, decoder, files, true);
}

void load_adapter(Device& device, Decoder& decoder, const StoredTensors& file) {
  load(device, decoder, {file}, false);
}

void start_adapter(Trainer& trainer, uint64_t seed) {
  for (const Place& place : weight_places(trainer.decoder())) {
    const Weight& weight = *place.weight;
    if (weight.origin == Origin::model) continue;
    const double bound =
        weight.origin == Origin::lora_down ? 1 / std::sqrt(weight.shape.back()) : 0;
    const uint64_t key = derive(seed, place.name);
    fill_place(trainer.device(), place, DType::float32, [&](Tensor run, int64_t first) {
      for (int64_t index = 0; index < run.size(); ++index) {
        const double unit = uniform(derive(key, static_cast<uint64_t>(first + index)));
        run.data<float>()[index] = static_cast<float>(2 * bound * unit - bound);
      }
    });
  }
}

void load_moments(Trainer& trainer, const StoredTensors& file) {
  const StoredModel moments{file};
  for (const Place& place : moment_places(trainer)) read_place(trainer.device(), place, moments);
}

void save_trained(Trainer& trainer, const Path& path, DType dtype, const StoredModel& started) {
  const Architecture& model = trainer.decoder().model();
  const auto head = started.tensors.all().find(head_weight(model));
  const bool copies = !model.predicts() && !model.lora && !model.config.tied_embeddings &&
                      head != started.tensors.all().end();
  save(trainer, weight_places(trainer.decoder()), path, dtype, copies ? &head->second : nullptr);
}

void save_moments(Trainer& trainer, const Path& path) {
  save(trainer, moment_places(trainer), path, DType::float32);
}

}  // namespace longtune
