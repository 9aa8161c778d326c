#pragma once

// What lies between the matmuls of the delta rule's chunked form. DeltaSteps has the equations.

#include "backend/cuda/device/delta/arguments.h"
#include "backend/cuda/device/team.h"

namespace longtune::cuda::fused {

// Whose a row of the stacks is.
struct StackedRow {
  int head;
  int in_chunk;
  int token;  // which may lie beyond the last

  StackedRow(int64_t row, int heads)
      : head(static_cast<int>(row) / chunk_tokens % heads),
        in_chunk(static_cast<int>(row) % chunk_tokens),
        token(static_cast<int>(row) / chunk_tokens / heads * chunk_tokens + in_chunk) {}
};

// The decay over a run of tokens. Its logarithms all have one sign and none is ever subtracted, so
// a huge one costs no accuracy in the runs that leave it out.
struct Decay {
  double logarithm = 0;
  bool is_cut = false;  // by the start of a sample

  float value() const { return is_cut ? 0 : expf(static_cast<float>(logarithm)); }
};

// A thread goes through its chunk: up to its own token for the incoming state, and from there on
// for its column of the decays.
inline void compute(const DeltaRuleDecays& call) {
  const ChunkColumns& columns = call.columns;
  const int64_t row = index_in_grid();
  if (row >= columns.strengths.rows) return;
  const StackedRow own{row, columns.heads};
  Decay decay;
  float from_start = 0;
  for (int i = 0; i < chunk_tokens; ++i) {
    const int token = own.token - own.in_chunk + i;
    if (token < call.rates.rows) {
      decay.logarithm += element<float>(call.rates, token, columns.heads + own.head);
      decay.is_cut = element<int32_t>(call.positions, token) == 0 || decay.is_cut;
    }
    float value = decay.value();
    if (i == own.in_chunk) {
      from_start = value;
      decay = {};
      value = 1;
    }
    element<float>(call.decays, row - own.in_chunk + i, own.in_chunk) =
        i < own.in_chunk ? 0 : value;
  }
  element<float>(columns.from_start, row) = from_start;
  element<float>(columns.to_end, row) = decay.value();
  element<float>(columns.strengths, row) =
      own.token < call.rates.rows ? element<float>(call.rates, own.token, own.head) : 0;
}

inline void compute(const DeltaRuleStack& call) {
  const Place place = own_place(call.plain);
  if (place.empty()) return;
  const StackedRow own{place.row, call.columns.heads};
  const int sharers = call.columns.heads * call.head_dim / static_cast<int>(call.tokens.columns);
  const Place source =
      place_before(own.token < call.tokens.rows ? call.head_dim : 0, own.token, place.column);
  const Pack pack = load(call.tokens, source.shifted(own.head / sharers * call.head_dim));
  const auto store_decayed = [&](const Matrix& stack, const Matrix& decays) {
    if (stack.rows > 0) store_wide(stack, place, element<float>(decays, place.row) * pack);
  };
  store_wide(call.plain, place, pack);
  store_decayed(call.from_start, call.columns.from_start);
  store_decayed(call.to_end, call.columns.to_end);
}

inline void compute(const DeltaRuleUnstack& call) {
  const Team team = own_team(call.runs);
  const int64_t sharers = call.heads / call.runs.in_a_row;
  const int64_t first_matrix =
      team.row / chunk_tokens * call.heads + team.first_column / call.runs.width * sharers;
  team.each_place([&](Place place) {
    Pack total{};
    for (int64_t matrix = first_matrix; matrix < first_matrix + sharers; ++matrix) {
      const int64_t row = matrix * chunk_tokens + team.row % chunk_tokens;
      total = total + load_wide(call.stacked, team.within_run(place).in_row(row));
    }
    store(call.tokens, place, total);
  });
}

// In shared memory. With the spare column, a warp can go down a column or along a row.
struct Square {
  float values[chunk_tokens][chunk_tokens + 1];

  Pack along(int64_t row, int64_t column) const {
    return pack_of([&](int i) { return values[row][column + i]; });
  }
  Pack down(int64_t row, int64_t column) const {
    return pack_of([&](int i) { return values[row + i][column]; });
  }
  void set(int64_t row, int64_t column, const Pack& pack) {
    unrolled<pack_size>([&](int i) { values[row][column + i] = pack[i]; });
  }
};

struct TwoSquares {
  Square first, second;
};

// The team of a row of its block's square.
inline Team team_of_square() {
  constexpr int threads = block_threads / chunk_tokens;
  return {threads, block_index() * chunk_tokens + thread_index() / threads, 0, chunk_tokens};
}

inline Pack below_diagonal(Place place, const Pack& pack) {
  return pack_of([&](int i) { return place.column + i < place.row % chunk_tokens ? pack[i] : 0; });
}

// By forward substitution, in which a thread needs no column of the inverse but its own.
inline void compute(const DeltaRuleSolve& call) {
  Square& system = shared<TwoSquares>().first;
  Square& inverse = shared<TwoSquares>().second;
  const Team team = team_of_square();
  const int64_t own_row = team.row % chunk_tokens;
  team.each_place([&](Place place) {
    const Pack decays = load_wide(call.decays, place);
    const Pack scores = below_diagonal(place, decays * load_wide(call.key_scores, place));
    if (call.query_scores.rows > 0) {
      store_wide(call.query_scores, place, decays * load_wide(call.query_scores, place));
    }
    if (call.inverse.rows > 0) store_wide(call.key_scores, place, scores);
    system.set(own_row, place.column, element<float>(call.strengths, team.row) * scores);
    inverse.set(own_row, place.column,
                pack_of([&](int i) { return place.column + i == own_row ? 1.0F : 0.0F; }));
  });
  barrier();
  if (const int column = thread_index(); column < chunk_tokens) {
    const int first = column / warp_threads * warp_threads;  // Above it, the warp has only zeros.
    for (int row = first + 1; row < chunk_tokens; ++row) {
      Pack terms{};
      for (int k = first; k < row; k += pack_size) {
        terms = terms + system.along(row, k) * inverse.down(k, column);
      }
      inverse.values[row][column] -= sum(terms);
    }
  }
  barrier();
  team.each_place([&](Place place) {
    const Pack pack = inverse.along(own_row, place.column);
    const int64_t first = team.row - own_row + place.column;
    store_wide(call.solution, place,
               pack * pack_of([&](int i) { return element<float>(call.strengths, first + i); }));
    if (call.inverse.rows > 0) store_wide(call.inverse, place, pack);
  });
}

// A block's strip of a state, before a chunk and after it, in turns.
struct StateStrips {
  static constexpr int row_packs = DeltaRuleScan::strip_columns / pack_size;

  struct alignas(16) Strip {
    Pack rows[largest_key_dim][row_packs];
  } turns[2];
};

// One pack of a row of transitions * state, for the matrix that begins at row `top`.
inline Pack transformed(const DeltaRuleScan& call, int64_t top, int row,
                        const StateStrips::Strip& state, int pack) {
  constexpr int packs_at_once = 4;  // on their way from memory
  Pack total{};
  for (int first = 0; first < call.key_dim; first += packs_at_once * pack_size) {
    Pack factors[packs_at_once];
    unrolled<packs_at_once>([&](int turn) {
      const Place place = place_before(call.key_dim, top + row, first + turn * pack_size);
      const auto transposed = [&](int i) {
        return i < place.count ? element<float>(call.transitions, top + place.column + i, row) : 0;
      };
      factors[turn] = call.is_backward ? pack_of(transposed) : load_wide(call.transitions, place);
    });
    unrolled<packs_at_once>([&](int turn) {
      const int k = first + turn * pack_size;
      if (k >= call.key_dim) return;
      unrolled<pack_size>(
          [&](int i) { total = total + factors[turn][i] * state.rows[k + i][pack]; });
    });
  }
  return total;
}

// Columns of a state never mix, so a block takes its strip through every chunk without the others.
inline void compute(const DeltaRuleScan& call) {
  constexpr int row_step = block_threads / StateStrips::row_packs;
  StateStrips::Strip* turns = shared<StateStrips>().turns;
  const int strips = tiles_in(call.columns, DeltaRuleScan::strip_columns);
  const int64_t head = block_index() / strips;
  const int pack = thread_index() % StateStrips::row_packs;
  const int first_row = thread_index() / StateStrips::row_packs;
  const Place own = place_before(
      call.columns, 0, block_index() % strips * DeltaRuleScan::strip_columns + pack * pack_size);
  const int64_t matrix_rows = call.transitions.rows / call.chunks / call.heads;

  for (int row = first_row; row < packs_in(call.key_dim) * pack_size; row += row_step) {
    const bool is_given = call.first.rows > 0 && row < call.key_dim;
    turns[1].rows[row][pack] = {};
    turns[0].rows[row][pack] =
        is_given ? load_wide(call.first, own.in_row(head * call.key_dim + row))
                 : pack_of([&](int i) { return own.column + i == row ? call.diagonal : 0; });
  }
  for (int step = 0; step < call.chunks; ++step) {
    barrier();  // The state is whole, and nobody still reads the one before it.
    const StateStrips::Strip& state = turns[step % 2];
    const int64_t matrix = (call.is_backward ? call.chunks - 1 - step : step) * call.heads + head;
    const float kept = call.from_start.rows == 0
                           ? 0
                           : element<float>(call.from_start, (matrix + 1) * chunk_tokens - 1);
    for (int row = first_row; row < call.key_dim && !own.empty(); row += row_step) {
      const Place place = own.in_row(matrix * matrix_rows + row);
      const Pack offset = call.offsets.rows > 0 ? load_wide(call.offsets, place) : Pack{};
      const Pack before = state.rows[row][pack];
      const Pack after =
          kept * before + (offset + transformed(call, matrix * matrix_rows, row, state, pack));
      turns[1 - step % 2].rows[row][pack] = after;
      if (call.records) store_wide(call.offsets, place, before);
      if (step + 1 == call.chunks && call.last.rows > 0) {
        store_wide(call.last, own.in_row(head * call.key_dim + row), after);
      }
    }
  }
}

inline void compute(const DeltaRuleBackwardRows& call) {
  const ChunkColumns& columns = call.columns;
  const Team team = own_team(call.rows);
  const int64_t row = team.spare() ? 0 : team.row;
  const float strength = element<float>(columns.strengths, row);
  const float from_start = element<float>(columns.from_start, row);
  const float to_end = element<float>(columns.to_end, row);
  float d_log_from_start = 0;
  float d_log_to_end = 0;
  team.each_place([&](Place place) {
    const Pack query = load_wide(call.queries, place);
    const Pack key = load_wide(call.keys, place);
    const Pack d_query = from_start * load_wide(call.d_queries, place);
    const Pack d_reading = -strength * from_start * load_wide(call.d_keys, place);
    const Pack d_writing = to_end * load_wide(call.d_keys_to_end, place);
    d_log_from_start += sum(query * d_query + key * d_reading);
    d_log_to_end += sum(key * d_writing);
    store_wide(call.d_queries, place, d_query);
    store_wide(call.d_keys, place, d_reading + d_writing);
  });

  const StackedRow own{row, columns.heads};
  const int64_t value_dim = call.d_values.columns / columns.heads;
  const bool is_real = !team.spare() && own.token < call.d_values.rows;
  float d_strength = 0;
  Team{team.threads, row, 0, is_real ? value_dim : 0}.each_place([&](Place place) {
    const Pack d_error = load_wide(call.d_errors, place);
    d_strength += sum(d_error * load_wide(call.errors, place));
    store(call.d_values, place.in_row(own.token).shifted(own.head * value_dim), strength * d_error);
  });

  const auto write_total = [&](const Matrix& column, float share) {
    const float total = team.reduce(share);
    if (!team.spare() && team.member() == 0) element<float>(column, row) = total;
  };
  write_total(call.gradients.strengths, d_strength);
  write_total(call.gradients.log_from_start, d_log_from_start);
  write_total(call.gradients.log_to_end, d_log_to_end);
}

// A token's log-decay is in every decay that passes over it, and its gradient is the sum of theirs.
// The usual difference of row and column sums would leave rounding errors where that sum is 0.
inline void compute(const DeltaRuleBackwardScores& call) {
  Square& d_log_decays = shared<TwoSquares>().first;
  Square& d_key_dots = shared<TwoSquares>().second;
  const ChunkColumns& columns = call.columns;
  const Team team = team_of_square();
  const int64_t own_row = team.row % chunk_tokens;
  const int64_t top = team.row - own_row;
  const float strength = element<float>(columns.strengths, team.row);
  float d_strength = 0;
  team.each_place([&](Place place) {
    const Pack decays = load_wide(call.decays, place);
    const Pack d_query_scores = load_wide(call.d_query_scores, place);
    const Pack d_system = below_diagonal(place, load_wide(call.d_key_scores, place));
    const Pack by_keys = d_system * load_wide(call.key_scores, place);
    d_strength += sum(by_keys);
    d_log_decays.set(own_row, place.column,
                     d_query_scores * load_wide(call.query_scores, place) + strength * by_keys);
    d_key_dots.set(own_row, place.column, strength * d_system * decays);
    store_wide(call.d_query_scores, place, d_query_scores * decays);
  });
  d_strength = team.reduce(d_strength) + element<float>(call.gradients.strengths, team.row);
  const Team block{block_threads, block_index(), 0, call.states.columns};
  const float d_log_kept = element<float>(columns.from_start, top + chunk_tokens - 1) *
                           block.reduce(own_dot(block, call.states, call.d_states));

  barrier();
  team.each_place([&](Place place) {
    store_wide(call.d_key_scores, place,
               d_key_dots.along(own_row, place.column) + d_key_dots.down(place.column, own_row));
  });
  if (const int i = thread_index(); i < chunk_tokens) {
    // Entry (i, t) becomes the sum over the decays that end at token i and pass over token t.
    float total = element<float>(call.gradients.log_from_start, top + i);
    for (int t = 0; t <= i; ++t) {
      const float next = d_log_decays.values[i][t];
      d_log_decays.values[i][t] = total;
      total += next;
    }
  }
  barrier();
  const StackedRow own{team.row, columns.heads};
  float d_log_decay = 0;
  for (int i = team.member(); i < chunk_tokens; i += team.threads) {
    d_log_decay += i < own_row ? element<float>(call.gradients.log_to_end, top + i)
                               : d_log_decays.values[i][own_row];
  }
  d_log_decay = team.reduce(d_log_decay) + d_log_kept;
  if (team.member() != 0 || own.token >= call.d_rates.rows) return;
  element<float>(call.d_rates, own.token, own.head) = d_strength;
  element<float>(call.d_rates, own.token, columns.heads + own.head) = d_log_decay;
}

}  // namespace longtune::cuda::fused
