#pragma once

// The delta rule's kernels that need no chunks: its convolution, its rates and decoding.

#include "backend/cuda/device/delta/arguments.h"
#include "backend/cuda/device/team.h"

namespace longtune::cuda::fused {

inline void compute(const ConvertRuns& call) {
  const Team team = own_team(call.runs);
  const int64_t run = team.first_column / call.runs.width;
  team.each_place([&](Place place) {
    const auto in_side = [&](const ConvertRuns::Side& side) {
      return place.shifted(side.first + run * side.step - team.first_column);
    };
    store(call.out.matrix, in_side(call.out), load(call.in.matrix, in_side(call.in)));
  });
}

inline float value_at(const Matrix& matrix, int64_t row, int64_t column) {
  return load(matrix, {row, column, 1})[0];
}

inline void set_value(const Matrix& matrix, int64_t row, int64_t column, float value) {
  store(matrix, {row, column, 1}, Pack{{value}});
}

inline bool has_row(const Matrix& matrix, int64_t row) { return row >= 0 && row < matrix.rows; }

// A pack that runs down a column of float32 or bfloat16. Rows that the matrix lacks read as 0.
inline Pack load_down(const Matrix& matrix, int64_t row, int64_t column) {
  if (matrix.format == Format::float32) {
    return pack_of([&](int i) {
      return has_row(matrix, row + i) ? element<float>(matrix, row + i, column) : 0;
    });
  }
  return pack_of([&](int i) {
    const uint32_t bits = has_row(matrix, row + i) ? element<uint16_t>(matrix, row + i, column) : 0;
    return float_of(bits << 16U);
  });
}

inline void store_down(const Matrix& matrix, int64_t row, int64_t column, const Pack& pack) {
  unrolled<pack_size>([&](int i) {
    if (has_row(matrix, row + i)) set_value(matrix, row + i, column, pack[i]);
  });
}

// A thread's rows of one column. A spare thread has none.
struct Stretch {
  int64_t column;
  int64_t first;
  int64_t end;

  Stretch(int64_t rows, int64_t columns, int64_t rows_a_thread)
      : column(index_in_grid() % columns),
        first(index_in_grid() / columns * rows_a_thread),
        end(first + rows_a_thread < rows ? first + rows_a_thread : rows) {}

  bool empty() const { return first >= end; }
};

// A column's weights, by how many rows they look back. There are no more taps than a pack holds.
inline Pack weights_by_lag(const Matrix& weight, int64_t column) {
  const Pack taps = load(weight, {column, 0, static_cast<int>(weight.columns)});
  return pack_of([&](int lag) {
    return sum(pack_of([&](int tap) { return tap + lag + 1 == weight.columns ? taps[tap] : 0; }));
  });
}

// The inputs of a pack of rows: their own, and those of the pack before.
struct Taps {
  Pack before;
  Pack own;
  int reaches[pack_size];  // the largest lag within each row's sample; -1 beyond the last row

  // Calls visit(i, lag, x) for each input x of each row i.
  template <typename Visit>
  void each(Visit visit) const {
    unrolled<pack_size>([&](int i) {
      unrolled<pack_size>([&](int lag) {
        const int at = (i - lag) & (pack_size - 1);
        if (lag <= reaches[i]) visit(i, lag, lag > i ? before[at] : own[at]);
      });
    });
  }

  Pack sums(const Pack& weights) const {
    Pack all{};
    each([&](int i, int lag, float x) { all.values[i] += weights[lag] * x; });
    return all;
  }
};

inline int reach_of(const Convolution& in, int64_t row) {
  if (row >= in.x.rows) return -1;
  const int position = element<int32_t>(in.positions, row);
  return position < in.weight.columns ? position : static_cast<int>(in.weight.columns) - 1;
}

// Ready to advance to the stretch's first row.
inline Taps taps_before(const Convolution& in, const Stretch& stretch) {
  const Pack last = stretch.first == 0
                        ? load_down(in.history, in.history.rows - pack_size, stretch.column)
                        : load_down(in.x, stretch.first - pack_size, stretch.column);
  return {{}, last, {}};
}

inline void advance(Taps& taps, const Convolution& in, int64_t row, int64_t column) {
  taps.before = taps.own;
  taps.own = load_down(in.x, row, column);
  unrolled<pack_size>([&](int i) { taps.reaches[i] = reach_of(in, row + i); });
}

inline void compute(const Convolve& call) {
  const Stretch stretch{call.out.rows, call.out.columns, Convolve::rows_a_thread};
  if (stretch.empty()) return;
  const Pack weights = weights_by_lag(call.in.weight, stretch.column);
  Taps taps = taps_before(call.in, stretch);
  for (int64_t row = stretch.first; row < stretch.end; row += pack_size) {
    advance(taps, call.in, row, stretch.column);
    const Pack sums = taps.sums(weights);
    store_down(call.out, row, stretch.column, sums * sigmoid(sums));
  }
}

// A pack's gradient is complete once the next pack has added to it, so a thread goes one pack
// beyond its stretch.
inline void compute(const ConvolveBackward& call) {
  const Stretch stretch{call.d_x.rows, call.d_x.columns, ConvolveBackward::rows_a_thread};
  if (stretch.empty()) return;
  const Pack weights = weights_by_lag(call.in.weight, stretch.column);
  Taps taps = taps_before(call.in, stretch);
  Pack d_weights{};
  Pack d_own{};
  for (int64_t row = stretch.first; row < stretch.end + pack_size; row += pack_size) {
    const Pack d_out = load_down(call.d_out, row, stretch.column);
    advance(taps, call.in, row, stretch.column);
    const Pack sums = taps.sums(weights);
    const Pack opening = sigmoid(sums);
    const Pack d_sums = d_out * opening * (1 + sums * (1 + -1 * opening));
    Pack d_before = d_own;
    d_own = {};
    taps.each([&](int i, int lag, float x) {
      (lag > i ? d_before : d_own).values[(i - lag) & (pack_size - 1)] += weights[lag] * d_sums[i];
      if (row < stretch.end) d_weights.values[lag] += x * d_sums[i];
    });
    if (row > stretch.first) store_down(call.d_x, row - pack_size, stretch.column, d_before);
    if (row == 0) {
      store_down(call.d_history, call.d_history.rows - pack_size, stretch.column, d_before);
    }
  }
  const int64_t trained = call.d_weight.columns;
  unrolled<pack_size>([&](int lag) {
    if (lag >= trained) return;
    add_atomically(element<float>(call.d_weight, stretch.column, trained - 1 - lag),
                   d_weights[lag]);
  });
}

inline void compute(const DecodeConvolution& call) {
  const Stretch own{call.out.rows, call.out.columns, DecodeConvolution::rows_a_thread};
  if (own.empty()) return;
  const Matrix history{address_of<float>(call.in.history, element<int32_t>(call.slots, own.first)),
                       call.in.weight.columns - 1, call.out.columns, call.out.columns,
                       Format::float32};
  const float x = value_at(call.in.x, own.first, own.column);
  const Taps taps{load_down(history, history.rows - pack_size, own.column),
                  {{x}},
                  {reach_of(call.in, own.first)}};
  const float total = taps.sums(weights_by_lag(call.in.weight, own.column))[0];
  set_value(call.out, own.first, own.column, total * sigmoid(total));
  store_down(history, history.rows - pack_size, own.column, pack_of([&](int i) {
               return i + 1 < pack_size ? taps.before[(i + 1) % pack_size] : x;
             }));
}

inline float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

inline void compute(const DeltaRates& call) {
  const int64_t heads = call.bias.columns;
  const Stretch own{call.x.rows, heads, DeltaRates::rows_a_thread};
  if (own.empty()) return;
  const int64_t head = own.column;
  const float b = value_at(call.x, own.first, head);
  const float a = value_at(call.x, own.first, heads + head) + value_at(call.bias, 0, head);
  const float scale = -expf(value_at(call.log_scale, 0, head));
  element<float>(call.rates, own.first, head) = sigmoid(b);
  element<float>(call.rates, own.first, heads + head) = scale * softplus(a);
}

inline void compute(const DeltaRatesBackward& call) {
  const int64_t heads = call.bias.columns;
  const Stretch stretch{call.x.rows, heads, DeltaRatesBackward::rows_a_thread};
  if (stretch.empty()) return;
  const int64_t head = stretch.column;
  const float bias = value_at(call.bias, 0, head);
  const float scale = -expf(value_at(call.log_scale, 0, head));
  float d_bias = 0;
  float d_log_scale = 0;
  for (int64_t row = stretch.first; row < stretch.end; ++row) {
    const float b = value_at(call.x, row, head);
    const float a = value_at(call.x, row, heads + head) + bias;
    const float d_b = element<float>(call.d_rates, row, head) * sigmoid(b) * sigmoid(-b);
    const float d_softplus = scale * element<float>(call.d_rates, row, heads + head);
    const float d_a = d_softplus * sigmoid(a);
    set_value(call.d_x, row, head, d_b);
    set_value(call.d_x, row, heads + head, d_a);
    d_bias += d_a;
    d_log_scale += d_softplus * softplus(a);
  }
  if (call.d_bias.rows > 0) add_atomically(element<float>(call.d_bias, 0, head), d_bias);
  if (call.d_log_scale.rows > 0) {
    add_atomically(element<float>(call.d_log_scale, 0, head), d_log_scale);
  }
}

struct LaneSums {
  float of_threads[block_threads];
};

// The sum over the threads that are the same lane of their warps. All of the block must call it.
inline float sum_over_warps(float value) {
  float* all = shared<LaneSums>().of_threads;
  all[thread_index()] = value;
  barrier();
  const float total = sum(
      pack_of([&](int warp) { return all[warp * warp_threads + thread_index() % warp_threads]; }));
  barrier();
  return total;
}
static_assert(block_threads / warp_threads == pack_size, "a pack has a value for each warp");

// A lane has one column of the state, and the warps share out its rows.
inline void compute(const DecodeDeltaRule& call) {
  const int64_t heads = call.rates.columns / 2;
  const int strips = tiles_in(call.value_dim, warp_threads);
  const int64_t token = block_index() / strips / heads;
  const int64_t head = block_index() / strips % heads;
  const int64_t column = block_index() % strips * warp_threads + thread_index() % warp_threads;
  const bool has_column = column < call.value_dim;
  const int64_t first_key = head / (heads * call.key_dim / call.keys.columns) * call.key_dim;
  const Matrix state{address_of<float>(call.states, element<int32_t>(call.slots, token),
                                       head * call.key_dim * call.value_dim),
                     has_column ? call.key_dim : 0, call.value_dim, call.value_dim,
                     Format::float32};
  const bool begins = element<int32_t>(call.positions, token) == 0;
  const float decay = expf(element<float>(call.rates, token, heads + head));
  // Calls visit(row, place of the key's values, the decayed state's) for this thread's rows.
  const auto each_pack = [&](auto visit) {
    for (int row = thread_index() / warp_threads * pack_size; row < state.rows;
         row += block_threads / warp_threads * pack_size) {
      visit(row, place_before(call.key_dim, token, row).shifted(first_key),
            begins ? Pack{} : decay * load_down(state, row, column));
    }
  };

  const int64_t in_row = head * call.value_dim + column;
  const float value = has_column ? value_at(call.values, token, in_row) : 0;
  float recalled = 0;
  each_pack([&](int /*row*/, Place place, const Pack& old) {
    recalled += sum(load(call.keys, place) * old);
  });
  const float update = element<float>(call.rates, token, head) * (value - sum_over_warps(recalled));
  float output = 0;
  each_pack([&](int row, Place place, const Pack& old) {
    const Pack updated = old + update * load(call.keys, place);
    output += sum(load(call.queries, place) * updated);
    store_down(state, row, column, updated);
  });
  output = sum_over_warps(output);
  if (has_column && thread_index() < warp_threads) set_value(call.out, token, in_row, output);
}

}  // namespace longtune::cuda::fused
