#include "train/weight_files.h"

#include <cmath>

#include "core/random.h"
#include "model/weight_check.h"
#include "parallel/host_collectives.h"
#include "train/quantized_place.h"

namespace longtune {
namespace {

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

void load(ModelWeights& weights, const StoredModel& files, bool of_model, int threads = 1) {
  cpu::ThreadPool pool{threads};
  for (const Place& place : weight_places(weights)) {
    if ((place.weight->origin == Origin::model) != of_model) continue;
    if (place.quantization) {
      read_quantized_place(weights.device(), place, files, pool);
    } else {
      read_place(weights.device(), place, files);
    }
  }
}

}  // namespace

void load_model(ModelWeights& weights, const StoredModel& files, int threads) {
  load(weights, files, true, threads);
}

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
  save_places(weights, weight_places(weights), path, dtype,
              weights.model().lora ? nullptr : &started);
}

}  // namespace longtune
