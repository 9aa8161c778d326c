#pragma once

// RMS norms. A team reads its run twice, the second time from the cache.

#include "backend/cuda/device/sums.h"

namespace longtune::cuda::fused {

inline float inverse_rms(float squares, const Runs& runs, float epsilon) {
  return 1 / sqrtf(squares / static_cast<float>(runs.width) + epsilon);
}

inline void write_normalised(const RmsNorm& norm, const Team& team, float squares) {
  const float scale = inverse_rms(squares, norm.runs, norm.epsilon);
  team.each_place([&](Place place) {
    const Packet weight = fetch(norm.weight, team.within_run(place));
    const Pack x = load(norm.x, place);
    store(norm.out, place, scale * x * (norm.offset + widen(weight)));
  });
}

inline void compute(const RmsNorm& call) {
  const Team team = own_team(call.runs);
  write_normalised(call, team, sum_of_squares(team, call.x));
}

inline void compute(const AddAndNorm& call) {
  const RmsNorm& norm = call.norm;
  const Team team = own_team(norm.runs);
  float squares = 0;
  team.each_place([&](Place place) {
    const Packet residual = fetch(call.residual, place);
    const Pack before = load(norm.x, place);
    const Pack after = before + widen(residual);
    store(norm.x, place, after);
    // The backward pass will see only what was stored.
    const Pack x = widen(rounded(after, norm.x.format));
    squares += sum(x * x);
  });
  write_normalised(norm, team, team.reduce(squares));
}

// Writes d_x, and passes this run's share of the weight's gradient to `collect(place, share)`.
template <typename Collect>
void differentiate(const FrozenNormBackward& norm, const Team& team, Collect collect) {
  struct Inputs {
    Pack x, d_out, d_normal;
  };
  const auto inputs_at = [&](Place place) {
    const Packet x = fetch(norm.x, place);
    const Packet weight = fetch(norm.weight, team.within_run(place));
    const Pack d_out = load(norm.d_out, place);
    return Inputs{widen(x), d_out, d_out * (norm.offset + widen(weight))};
  };
  float squares = 0;
  float products = 0;
  team.each_place([&](Place place) {
    const Inputs in = inputs_at(place);
    squares += sum(in.x * in.x);
    products += sum(in.x * in.d_normal);
  });
  const float scale = inverse_rms(team.reduce(squares), norm.runs, norm.epsilon);
  const float along = scale * team.reduce(products) / static_cast<float>(norm.runs.width);
  team.each_place([&](Place place) {
    assign_or_add(norm.d_x, place, norm.adds, [&] {
      const Inputs in = inputs_at(place);
      const Pack normal = scale * in.x;
      collect(team.within_run(place), in.d_out * normal);
      return scale * (in.d_normal - along * normal);
    });
  });
}

inline void compute(const FrozenNormBackward& call) {
  differentiate(call, own_team(call.runs), [](Place /*place*/, const Pack& /*share*/) {});
}

// Each team sums its shares in shared memory, and the block adds them to d_weight once. Columns
// that find no room there, past 8,192, are added at every run.
inline void compute(const TrainedNormBackward& call) {
  constexpr int room = 1024;
  const Runs& runs = call.norm.runs;
  const int teams = teams_in_a_block(runs);
  const int packs_a_team = room / teams;
  auto& sums = shared<SharedPacks<room>>();
  for (int slot = thread_index(); slot < room; slot += block_threads) sums.set(slot, {});
  barrier();

  for (int64_t block = block_index(); block * teams < runs.count; block += block_count()) {
    differentiate(call.norm, own_team(runs, block), [&](Place place, const Pack& share) {
      const int64_t pack = place.column / pack_size;
      if (pack >= packs_a_team) return add_atomically(call.d_weight, place, share);
      const int slot = team_in_block(runs) * packs_a_team + static_cast<int>(pack);
      sums.set(slot, sums.get(slot) + share);
    });
  }
  barrier();

  for (int column = thread_index(); column < runs.width && column < packs_a_team * pack_size;
       column += block_threads) {
    float total = 0;
    for (int slot = column / pack_size; slot < room; slot += packs_a_team) {
      total += sums.values[column % pack_size][slot];
    }
    add_atomically(element<float>(call.d_weight, 0, column), total);
  }
}

}  // namespace longtune::cuda::fused
