#pragma once

// Sums over a whole matrix. They use no atomics, so they come out the same in every run.

#include "backend/cuda/device/team.h"

namespace longtune::cuda::fused {

inline float sum_of_squares(const Team& team, const Matrix& matrix) {
  float squares = 0;
  team.each_pack(matrix, [&](Place /*place*/, const Pack& x) { squares += sum(x * x); });
  return team.reduce(squares);
}

inline void compute(const SumSquares& call) {
  const int64_t first = block_index() * call.part_width;
  const int64_t left = call.in.columns - first;
  const Team team{block_threads, 0, first, left < call.part_width ? left : call.part_width};
  const float squares = sum_of_squares(team, call.in);
  if (team.member() == 0) element<float>(call.sums, block_index()) = squares;
}

// By value and then by thread, so that neighbouring threads use different banks.
template <int count>
struct SharedPacks {
  float values[pack_size][count];

  Pack get(int index) const {
    return pack_of([&](int i) { return values[i][index]; });
  }
  void set(int index, const Pack& pack) {
    for (int i = 0; i < pack_size; ++i) values[i][index] = pack[i];
  }
};

inline void compute(const SumColumns& call) {
  const int thread = thread_index();
  const int64_t strips = block_count() / call.sums.rows;
  const int64_t pack = block_index() % strips * call.strip_packs + thread % call.strip_packs;
  const Place place = place_before(call.in.columns, block_index() / strips, pack * pack_size);
  const int rows_at_once = block_threads / call.strip_packs;
  const int64_t step = call.sums.rows * rows_at_once;

  Pack total{};
  for (int64_t row = place.row * rows_at_once + thread / call.strip_packs; row < call.in.rows;
       row += 2 * step) {
    const bool has_next = row + step < call.in.rows;
    const Packet next = has_next ? fetch(call.in, place.in_row(row + step)) : Packet{};
    const Pack first = load(call.in, place.in_row(row));
    total = total + (first + widen(next));
  }

  auto& totals = shared<SharedPacks<block_threads>>();
  for (int half = block_threads / 2; half >= call.strip_packs; half /= 2) {
    if (thread >= half && thread < 2 * half) totals.set(thread, total);
    barrier();
    if (thread < half) total = total + totals.get(thread + half);
  }
  if (thread < call.strip_packs) assign_or_add(call.sums, place, call.adds, [&] { return total; });
}

}  // namespace longtune::cuda::fused
