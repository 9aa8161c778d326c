#pragma once

// Rotary position embedding.

#include "backend/cuda/device/norms.h"

namespace longtune::cuda::fused {

inline void compute(const RotaryTable& call) {
  const int64_t half = call.frequencies.columns;
  const int64_t row = index_in_grid() / half;
  const int64_t column = index_in_grid() - row * half;
  if (row >= call.table.rows) return;
  const double angle =
      element<int32_t>(call.positions, row) * element<double>(call.frequencies, 0, column);
  double sine = 0;
  double cosine = 0;
  sincos(angle, &sine, &cosine);
  element<float>(call.table, row, column) = static_cast<float>(call.scale * cosine);
  element<float>(call.table, row, half + column) = static_cast<float>(call.scale * sine);
}

// Turns a team's head, each pack of which first becomes `prepare(place, pack)`. A thread takes the
// same columns of both halves, so `out` may be x.
template <typename Prepare>
void turn(const Rotate& call, Team team, Prepare prepare) {
  team.width /= 2;
  team.each_place([&](Place front) {
    const Place back = front.shifted(team.width);
    const Packet halves[] = {fetch(call.x, front), fetch(call.x, back)};
    const Pack u = prepare(front, widen(halves[0]));
    const Pack v = prepare(back, widen(halves[1]));
    const Packet cosines = fetch(call.table, team.within_run(front).in_row(team.row));
    const Pack sine = call.sine_sign * load(call.table, team.within_run(back).in_row(team.row));
    const Pack cosine = widen(cosines);
    store(call.out, front, u * cosine - v * sine);
    store(call.out, back, v * cosine + u * sine);
  });
}

inline void compute(const Rotate& call) {
  turn(call, own_team(call.heads), [](Place /*place*/, const Pack& x) { return x; });
}

inline void compute(const NormAndRotate& call) {
  const RmsNorm& norm = call.norm;
  const Team team = own_team(norm.runs);
  const float scale = inverse_rms(sum_of_squares(team, norm.x), norm.runs, norm.epsilon);
  turn({norm.runs, norm.out, norm.x, call.table, 1}, team, [&](Place place, const Pack& x) {
    return scale * x * load(norm.weight, team.within_run(place));
  });
}

}  // namespace longtune::cuda::fused
