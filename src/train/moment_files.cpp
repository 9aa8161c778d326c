#include "train/moment_files.h"

#include <fmt/format.h>

#include "train/places.h"

namespace longtune {
namespace {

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

}  // namespace

void load_moments(Optimizer& optimizer, const StoredTensors& file) {
  const StoredModel moments{file};
  for (const Place& place : moment_places(optimizer))
    read_place(optimizer.weights().device(), place, moments);
}

void save_moments(Optimizer& optimizer, const Path& path) {
  save_places(optimizer.weights(), moment_places(optimizer), path, DType::float32);
}

}  // namespace longtune
