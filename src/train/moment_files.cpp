#include "train/moment_files.h"

#include <fmt/format.h>

#include "train/coded_moment_files.h"
#include "train/places.h"

namespace longtune {
namespace {

std::vector<Place> moment_places(Optimizer& optimizer) {
  std::vector<Place> places;
  for (BankOptimizer& bank_optimizer : optimizer.banks()) {
    each_trained(bank_optimizer.bank(), [&](const Place& place, Span rows) {
      for (const auto& [moment, store] : bank_optimizer.moments().named()) {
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
  if (optimizer.kind() == OptimizerKind::adamw_8bit) return load_coded_moments(optimizer, file);
  const StoredModel moments{file};
  for (const Place& place : moment_places(optimizer))
    read_place(optimizer.weights().device(), place, moments);
}

void save_moments(Optimizer& optimizer, const Path& path) {
  if (optimizer.kind() == OptimizerKind::adamw_8bit) return save_coded_moments(optimizer, path);
  save_places(optimizer.weights(), moment_places(optimizer), path, DType::float32);
}

}  // namespace longtune
