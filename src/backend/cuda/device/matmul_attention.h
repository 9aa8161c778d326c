#pragma once

// What lies between the matmuls, when attention is computed by cuBLAS.

#include "backend/cuda/device/softmax.h"

namespace longtune::cuda::fused {

// Where a pack of a team's head lies once the heads of so many tokens are stacked.
inline Place stacked_place(const Team& team, Place place, int64_t tokens) {
  return team.within_run(place).in_row(team.first_column / team.width * tokens + team.row);
}

inline void compute(const MatmulAttentionStack& call) {
  const Team team = own_team(call.heads);
  const bool has_means = call.means.rows > 0;
  float products = 0;
  team.each_place([&](Place place) {
    const Packet outputs = has_means ? fetch(call.outputs, place) : Packet{};
    const Pack in = load(call.in, place);
    store(call.stacked, stacked_place(team, place, call.in.rows), in);
    products += sum(in * widen(outputs));
  });
  if (!has_means) return;
  const float mean = team.reduce(products);
  if (team.spare() || team.member() != 0) return;
  element<float>(call.means, team.first_column / team.width, team.row) = mean;
}

inline void compute(const MatmulAttentionUnstack& call) {
  const Team team = own_team(call.heads);
  team.each_place([&](Place place) {
    assign_or_add(call.sums, place, /*adds=*/true,
                  [&] { return load(call.stacked, stacked_place(team, place, call.sums.rows)); });
  });
}

inline void compute(const MatmulAttentionMerge& call) {
  const Team team = own_team(call.merge.heads);
  merge(call.merge, team,
        [&](Place place) { return stacked_place(team, place, call.merge.merged_values.rows); });
}

// Which values of a pack of scores are of keys that their query sees.
struct Sight {
  int first, end;

  Sight(const ScoreBlock& block, int query, Place place)
      : first(block.first_keys[query] - static_cast<int>(place.column)),
        end(block.end_keys[query] - static_cast<int>(place.column)) {}

  Pack seen_or(const Pack& values, float hidden) const {
    return pack_of([&](int i) { return i >= first && i < end ? values[i] : hidden; });
  }
};

inline Pack exponentials_below(const Pack& scores, float peak) {
  return pack_of([&](int i) { return expf(scores[i] - peak); });
}

// A thread has one pack, so the scores are read and capped once.
inline void compute(const MatmulAttentionSoftmax& call) {
  const Team team = own_team(call.rows);
  const Place place = team.place(team.first_offset());
  const int head = static_cast<int>(team.row) / call.block.queries;
  const int query = static_cast<int>(team.row) % call.block.queries;
  const Sight sight{call.block, query, place};
  const Pack scores = capped(load(call.block.scores, place), call.block.cap);
  const float peak = team.reduce(fold(sight.seen_or(scores, lowest), Larger{}), Larger{});
  const Pack weights = sight.seen_or(exponentials_below(scores, peak), 0);
  const float total = team.reduce(sum(weights));
  if (place.empty()) return;
  const bool sees_none = total == 0;
  store(call.weights, place, (sees_none ? 0 : 1 / total) * weights);
  if (team.member() != 0) return;
  element<float>(call.log_sum_exp, head, query) = sees_none ? float{lowest} : peak + logf(total);
}

inline void compute(const MatmulAttentionSoftmaxBackward& call) {
  const Place place = own_place(call.block.scores);
  if (place.empty()) return;
  const int head = static_cast<int>(place.row) / call.block.queries;
  const int query = static_cast<int>(place.row) % call.block.queries;
  const Sight sight{call.block, query, place};
  const float log_sum_exp = element<float>(call.merged_log_sum_exp, query, head);
  const float mean = element<float>(call.means, head, query);
  const Packet d_weights = fetch(call.d_weights, place);
  const Pack scores = capped(load(call.block.scores, place), call.block.cap);
  const Pack weights = exponentials_below(scores, log_sum_exp);
  const Pack d_scores = before_cap(weights * (-mean + widen(d_weights)), scores, call.block.cap);
  store(call.weights, place, sight.seen_or(weights, 0));
  store(call.d_scores, place, sight.seen_or(d_scores, 0));
}

}  // namespace longtune::cuda::fused
