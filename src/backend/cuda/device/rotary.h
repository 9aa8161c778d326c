#pragma once

// Rotary position embedding.

#include "backend/cuda/device/norms.h"

namespace longtune::cuda::fused {

inline void compute(const RotaryTable& call) {
  const int64_t half = call.frequencies.columns;
  const int64_t row = index_in_grid() / half;
  const int64_t column = index_in_grid() - row * half;
  if (row >= call.table.rows) return;
  const int32_t position = element<int32_t>(call.positions, row);
  const bool is_long =
      call.frequencies.rows == 2 && element<int32_t>(call.lengths, row) > call.original_positions;
  const double angle = position * element<double>(call.frequencies, is_long ? 1 : 0, column);
  double scale = call.scale;
  if (call.growth != 0) {
    const int64_t laps = position / call.original_positions;
    scale *= 1 + call.growth * log1p(static_cast<double>(laps));
  }
  double sine = 0;
  double cosine = 0;
  sincos(angle, &sine, &cosine);
  element<float>(call.table, row, column) = static_cast<float>(scale * cosine);
  element<float>(call.table, row, half + column) = static_cast<float>(scale * sine);
}

// Turns a team's head, each pack of which first becomes `prepare(place, pack)`. A thread takes the
// same columns of both halves, so `out` may be x.
template <typename Prepare>
void turn(const Rotate& call, Team team, Prepare prepare) {
  if (team.spare()) return;
  const int64_t turned = call.table.columns;
  const Team rest{team.threads, team.row, team.first_column + turned, team.width - turned};
  rest.each_place(
      [&](Place place) { store(call.out, place, prepare(place, load(call.x, place))); });
  team.width = turned / 2;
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
    return scale * x * (norm.offset + load(norm.weight, team.within_run(place)));
  });
}

}  // namespace longtune::cuda::fused
