#include <algorithm>
#include <iterator>

#include "backend/delta_steps.h"
#include "backend/trial/case_table.h"

namespace longtune {
namespace {

// Tokens that go on from `first_position`, and the rows at which further samples begin.
struct PackedTile {
  int64_t tokens;
  int64_t first_position = 0;
  std::vector<int64_t> starts;

  bool begins_a_sample() const { return first_position == 0 || !starts.empty(); }

  Tensor positions(Trial& t) const {
    return t.indices(tokens, [&](int64_t row) {
      const auto later = std::ranges::upper_bound(starts, row);
      return later == starts.begin() ? first_position + row : row - *std::prev(later);
    });
  }
};

// How a head's state fades.
enum class Fading {
  usual,      // over some tens of tokens
  slow,       // hardly at all
  with_gaps,  // hardly at all, but for a few tokens that wipe it out
  // Hardly at all, and nearly equal keys overwrite it at full strength. Their chunk's triangular
  // system is then as far from the identity as it gets.
  overwritten,
};

struct RuleCase {
  PackedTile tile;
  DeltaHeads heads;
  Fading fading = Fading::usual;
};

struct ConvolutionCase {
  PackedTile tile;
  int64_t columns;
  int64_t taps;
};

// In each of `runs` runs, some columns go to others.
struct RunsCase {
  int64_t rows;
  int64_t runs;
  int64_t out_width;
  Span to;
  int64_t in_width;
  Span from;
};

// These are contiguous in every form of trial.
Tensor whole_input(Trial& t, DType type, Extent shape, const Values& values = {}) {
  return t.input(type, {1, shape.rows * shape.columns}, values).reshaped(shape.rows, shape.columns);
}

Tensor whole_updated(Trial& t, Extent shape, Sum sum, const Values& values = {}) {
  return t.updated(wide, {1, shape.rows * shape.columns}, sum, values)
      .reshaped(shape.rows, shape.columns);
}

// Of sequences that decode. Some have just begun, their slots are out of order, and two are unused.
struct Sequences {
  int64_t count;

  int64_t slot_count() const { return count + 2; }

  Tensor slots(Trial& t) const {
    return t.indices(count, [&](int64_t row) { return (count + count / 2 - row) % count + 1; });
  }

  Tensor positions(Trial& t) const {
    return t.indices(count, [](int64_t row) { return row % 5 == 0 ? 1'000'000 : (row - 1) % 9; });
  }
};

// Heads of a length that no rounding takes beyond 1, in directions between `low` and 1.
Tensor unit_heads(Trial& t, DType type, int64_t tokens, const DeltaHeads& heads, double low = -1) {
  const Values any = t.random(low, 1);
  std::vector<double> squares(tokens * heads.key_heads);
  const auto squares_at = [&](int64_t row, int64_t column) -> double& {
    return squares[row * heads.key_heads + column / heads.key_dim];
  };
  for (int64_t row = 0; row < tokens; ++row) {
    for (int64_t column = 0; column < heads.key_width(); ++column)
      squares_at(row, column) += std::pow(any(row, column), 2);
  }
  return t.input(type, {tokens, heads.key_width()}, [&](int64_t row, int64_t column) {
    return (1 - 2 * unit_roundoff(type)) * any(row, column) / std::sqrt(squares_at(row, column));
  });
}

DeltaTokens drawn_tokens(Trial& t, int64_t tokens, const DeltaHeads& heads, DType type,
                         Fading fading) {
  const bool overwrites = fading == Fading::overwritten;
  const auto rate = [&, any = t.random(0, 1)](int64_t row, int64_t column) {
    const double draw = any(row, column);
    if (column < heads.value_heads) return overwrites ? 1 : draw;
    if (fading == Fading::usual) return -0.2 * draw * draw * draw;
    return fading == Fading::with_gaps && (row + 7 * column) % 41 == 0 ? -1e4 * draw : -2e-6 * draw;
  };
  return {unit_heads(t, type, tokens, heads),
          unit_heads(t, type, tokens, heads, overwrites ? 0.5 : -1),
          t.input(type, {tokens, heads.value_width()}),
          t.input(wide, {tokens, 2 * heads.value_heads}, rate)};
}

DeltaInputs drawn_inputs(Trial& t, const RuleCase& test, DType type, Direction direction) {
  const int64_t tokens = test.tile.tokens;
  return {drawn_tokens(t, tokens, test.heads, type, test.fading), test.heads,
          test.tile.positions(t),
          t.scratch(t.traits().delta_scratch_values(test.heads, tokens, direction))};
}

Extent state_shape(const DeltaHeads& heads) { return {heads.state_rows(), heads.value_dim}; }

// With unit keys, a token replaces as much of a state or of its gradient as it adds. So those stay
// about as large as 1, as do outputs and the values' gradients, and each is a sum over a head's
// rows and the tokens. The other gradients add up `count` products of two such values.
Sum through_the_rule(const Trial& t, const RuleCase& test, DType type, int64_t count = 1) {
  // A state, the triangular inverse, the errors, the updates and the scores, as factors.
  const int roundings = type == narrow ? 5 : 0;
  const double magnitude = random_walk(count).magnitude;
  return t.bound({test.heads.key_dim + test.tile.tokens + count, magnitude, roundings},
                 {4096, magnitude, roundings});
}

ConvolutionInputs drawn_inputs(Trial& t, const ConvolutionCase& test, DType type, DType weight) {
  return {t.input(type, {test.tile.tokens, test.columns}),
          whole_input(t, wide, {test.taps - 1, test.columns}),
          whole_input(t, weight, {test.columns, test.taps}), test.tile.positions(t)};
}

DecayWeights drawn_decay_weights(Trial& t, DType type, int64_t heads) {
  return {t.input(type, {1, heads}), t.input(type, {1, heads})};
}

namespace delta_cases {

void convert_runs(Trial& t, RunsCase test, DType to, DType from) {
  const Tensor out = t.updated(to, {test.rows, test.runs * test.out_width}, exact);
  const Tensor in = t.input(from, {test.rows, test.runs * test.in_width});
  t.kernels().convert_runs(out, test.to, in, test.from, test.runs);
}

void convolve(Trial& t, const ConvolutionCase& test, DType type, DType weight) {
  const Tensor out =
      t.output(type, {test.tile.tokens, test.columns}, t.bound(random_walk(test.taps)));
  t.kernels().convolve(out, drawn_inputs(t, test, type, weight));
}

void convolve_backward(Trial& t, const ConvolutionCase& test, DType type, DType weight,
                       bool frozen) {
  const Extent shape{test.tile.tokens, test.columns};
  const Sum over_taps = t.bound(random_walk(test.taps));
  const Tensor d_x = t.output(type, shape, over_taps);
  const Tensor d_history =
      whole_updated(t, {test.taps - 1, test.columns}, over_taps, constant(NAN));
  const Tensor d_weight =
      frozen ? Tensor{}
             : whole_updated(t, {test.columns, test.taps}, t.bound(random_walk(shape.rows)));
  const Tensor d_out = t.input(type, shape);
  t.kernels().convolve_backward(d_x, d_history, d_weight, d_out,
                                drawn_inputs(t, test, type, weight));
}

void decode_convolution(Trial& t, Extent shape, int64_t taps, DType type, DType weight) {
  const Sequences sequences{shape.rows};
  const Tensor out = t.output(type, shape, t.bound(random_walk(taps)));
  const ConvolutionInputs in{
      t.input(type, shape),
      whole_updated(t, {sequences.slot_count(), (taps - 1) * shape.columns}, exact),
      whole_input(t, weight, {shape.columns, taps}), sequences.positions(t)};
  t.kernels().decode_convolution(out, in, sequences.slots(t));
}

// The rates go down to 1e-7, each with a relative tolerance. The first row has the far ends.
void delta_rates(Trial& t, Extent heads, DType type, DType weight) {
  const Extent both{heads.rows, 2 * heads.columns};
  const Tensor rates = t.output(wide, both, t.bound({.magnitude = 0}, {4096, 0}));
  const Tensor x = t.input(type, both, [any = t.random(-14, 14)](int64_t row, int64_t column) {
    return row == 0 && column % 3 == 2 ? 1e4 * std::round(any(row, column)) : any(row, column);
  });
  t.kernels().delta_rates(rates, x, drawn_decay_weights(t, weight, heads.columns));
}

void delta_rates_backward(Trial& t, Extent heads, DType type, DType weight, bool frozen) {
  constexpr double largest = 8;  // about that of a log-decay
  const Extent both{heads.rows, 2 * heads.columns};
  const Sum over_rows{heads.rows, largest * random_walk(heads.rows).magnitude};
  const auto sums = [&] {
    return t.updated(wide, {1, heads.columns}, t.bound(over_rows, {4096, over_rows.magnitude}));
  };
  const Tensor d_x = t.output(type, both, t.bound(formula));
  const DecayWeights d_weights = frozen ? DecayWeights{} : DecayWeights{sums(), sums()};
  const Tensor d_rates = t.input(wide, both);
  const Tensor x = t.input(type, both, t.random(-largest, largest));
  t.kernels().delta_rates_backward(d_x, d_weights, d_rates, x,
                                   drawn_decay_weights(t, weight, heads.columns));
}

void delta_rule(Trial& t, const RuleCase& test, DType type) {
  const Sum sum = through_the_rule(t, test, type);
  const Tensor out = t.output(type, {test.tile.tokens, test.heads.value_width()}, sum);
  const Tensor state = whole_updated(t, state_shape(test.heads), sum);
  const DeltaInputs in = drawn_inputs(t, test, type, Direction::forward);
  t.kernels().delta_rule(out, state, in);
}

void delta_rule_map(Trial& t, const RuleCase& test, DType type) {
  const Sum sum = through_the_rule(t, test, type);
  const StateMap map{whole_updated(t, {test.heads.state_rows(), test.heads.key_dim},
                                   test.tile.begins_a_sample() ? exact : sum, constant(NAN)),
                     whole_updated(t, state_shape(test.heads), sum, constant(NAN))};
  DeltaInputs in = drawn_inputs(t, test, type, Direction::forward);
  in.queries = t.input(type, {test.tile.tokens, test.heads.key_width()}, constant(NAN));
  t.kernels().delta_rule_map(map, in);
}

// A log-decay's gradient is the product of a state with its gradient. In a chunked form, each token
// of the chunk is one more row of that state.
void delta_rule_backward(Trial& t, const RuleCase& test, DType type) {
  constexpr int64_t chunk = 64;
  const auto [key_heads, value_heads, key_dim, value_dim] = test.heads;
  const int64_t tokens = test.tile.tokens;
  const Sum sum = through_the_rule(t, test, type);
  const Sum of_keys = through_the_rule(t, test, type, value_heads / key_heads * value_dim);
  const Sum of_rates =
      through_the_rule(t, test, type, (key_dim + std::min(tokens, chunk)) * value_dim);
  const DeltaTokens gradients{t.output(type, {tokens, test.heads.key_width()}, of_keys),
                              t.output(type, {tokens, test.heads.key_width()}, of_keys),
                              t.output(type, {tokens, test.heads.value_width()}, sum),
                              t.output(wide, {tokens, 2 * value_heads}, of_rates)};
  const Tensor d_state = whole_updated(t, state_shape(test.heads), sum);
  const Tensor d_out = t.input(type, {tokens, test.heads.value_width()});
  const Tensor state = whole_input(t, wide, state_shape(test.heads));
  const DeltaInputs in = drawn_inputs(t, test, type, Direction::backward);
  t.kernels().delta_rule_backward(gradients, d_state, d_out, state, in);
}

void delta_state_backward(Trial& t, const RuleCase& test, DType type) {
  const Extent shape{test.tile.tokens, test.heads.value_width()};
  const Sum sum = test.tile.first_position == 0 ? exact : through_the_rule(t, test, type);
  const Tensor d_state = whole_updated(t, state_shape(test.heads), sum);
  const Tensor d_out = t.input(type, shape);
  DeltaInputs in = drawn_inputs(t, test, type, Direction::backward);
  in.values = t.input(type, shape, constant(NAN));
  t.kernels().delta_state_backward(d_state, d_out, in);
}

void decode_delta_rule(Trial& t, Sequences sequences, DeltaHeads heads, DType type) {
  const Sum sum = t.bound({heads.key_dim});
  const Tensor out = t.output(type, {sequences.count, heads.value_width()}, sum);
  const Tensor states = t.updated(wide, {sequences.slot_count(), heads.state_values()}, sum);
  const DeltaInputs in{drawn_tokens(t, sequences.count, heads, type, Fading::usual), heads,
                       sequences.positions(t)};
  t.kernels().decode_delta_rule(out, states, in, sequences.slots(t));
}

void add_head_products(Trial& t, DeltaHeads heads, bool is_transposed) {
  const Tensor out = whole_updated(t, state_shape(heads), t.bound(random_walk(heads.key_dim)));
  const Tensor a = whole_input(t, wide, {heads.state_rows(), heads.key_dim});
  t.kernels().add_head_products(out, is_transposed ? transposed(a) : Factor{a},
                                whole_input(t, wide, state_shape(heads)), heads.value_heads);
}

}  // namespace delta_cases

void add_convolution(CaseTable& table, const ConvolutionCase& test, DType type, DType weight) {
  table.add("convolve", with_values(delta_cases::convolve, test, type, weight));
  for (const bool frozen : {false, true}) {
    table.add("convolve_backward",
              with_values(delta_cases::convolve_backward, test, type, weight, frozen));
  }
}

void add_rule(CaseTable& table, const RuleCase& test, DType type) {
  table.add("delta_rule", with_values(delta_cases::delta_rule, test, type));
  table.add("delta_rule_map", with_values(delta_cases::delta_rule_map, test, type));
  table.add("delta_rule_backward", with_values(delta_cases::delta_rule_backward, test, type));
  table.add("delta_state_backward", with_values(delta_cases::delta_state_backward, test, type));
}

void add_convolution_cases(CaseTable& table) {
  add_convolution(table, {{37, 2, {5, 6, 8, 11, 32}}, 264, 4}, narrow, narrow);
  if (table.coverage != Coverage::tests) return;
  add_convolution(table, {{1}, 1, 2}, wide, wide);
  add_convolution(table, {{1, 5}, 65, 8}, narrow, DType::float16);
  add_convolution(table, {{2, 1}, 63, 4}, wide, narrow);
  add_convolution(table, {{63, 2, {1, 62}}, 64, 8}, wide, wide);
  add_convolution(table, {{64, 1'000'000}, 17, 2}, narrow, wide);
  add_convolution(table, {{65, 0, {1, 3, 6, 64}}, 5, 3}, wide, wide);
  add_convolution(table, {{261, 3, {64, 127, 257}}, 131, 4}, wide, wide);
}

void add_rule_cases(CaseTable& table) {
  using enum Fading;
  add_rule(table, {{67, 2}, {1, 2, 64, 32}}, narrow);
  add_rule(table, {{70, 9, {40, 41, 43, 64}}, {2, 2, 24, 40}, with_gaps}, narrow);
  // Float32 has bounds tight enough for the rates' gradients, and for a map that lasts three
  // chunks.
  add_rule(table, {{130, 7}, {1, 1, 32, 16}, slow}, wide);
  if (table.coverage != Coverage::tests) return;
  constexpr DeltaHeads odd{2, 4, 6, 5};
  for (const RuleCase& test :
       std::vector<RuleCase>{{{1}, {1, 1, 1, 1}},
                             {{1, 1}, odd},
                             {{63, 0, {1, 3, 6, 7, 62}}, {1, 3, 5, 6}},
                             {{64, 1'000'000}, {1, 1, 17, 33}, slow},
                             {{65, 2, {64}}, odd, with_gaps},
                             {{261, 1}, {1, 2, 16, 8}, with_gaps},
                             {{200, 7, {63, 65, 128, 190}}, {1, 1, 8, 16}, slow}}) {
    for (const DType type : {narrow, wide}) add_rule(table, test, type);
  }
  add_rule(table, {{70, 1}, {1, 1, 16, 7}, overwritten}, wide);
  add_rule(table, {{66, 3, {31}}, {1, 1, 128, 128}}, wide);
  add_rule(table, {{3, 3}, {1, 1, DeltaHeads::largest_dim, 3}}, narrow);
  add_rule(table, {{3, 3}, {1, 1, 3, DeltaHeads::largest_dim}}, wide);
}

}  // namespace

void add_delta_cases(CaseTable& table) {
  const Axis<DType> types{{narrow}, {narrow, wide}};
  const Axis<DType> weight_types{{narrow}, {wide, DType::float16}};
  const Axis<bool> either{{false, true}};
  const Axis<Extent> rate_shapes{{{37, 48}}, {{1, 1}, {65, 3}, {3, 65}}};
  const Axis<DeltaHeads> decoded{{{2, 4, 64, 32}}, {{1, 1, 1, 1}, {2, 6, 6, 5}, {1, 1, 17, 65}}};
  table.add("convert_runs", delta_cases::convert_runs,
            Axis<RunsCase>{{{37, 3, 64, {0, 64}, 128, {64, 128}}},
                           {{1, 1, 1, {0, 1}, 1, {0, 1}},
                            {65, 4, 2, {0, 2}, 5, {3, 5}},
                            {3, 3, 131, {1, 66}, 65, {0, 65}}}},
            types, types);
  add_convolution_cases(table);
  table.add("decode_convolution", delta_cases::decode_convolution,
            Axis<Extent>{{{7, 264}}, {{1, 1}, {11, 65}}}, Axis<int64_t>{{4}, {2, 4, 8}}, types,
            Axis<DType>{{narrow}, {wide}});
  table.add("delta_rates", delta_cases::delta_rates, rate_shapes, types, weight_types);
  table.add("delta_rates_backward", delta_cases::delta_rates_backward, rate_shapes, types,
            Axis<DType>{{narrow}}, either);
  table.add("add_head_products", delta_cases::add_head_products, decoded, either);
  add_rule_cases(table);
  table.add("decode_delta_rule", delta_cases::decode_delta_rule,
            Axis<Sequences>{{{3}}, {{1}, {19}}}, decoded, types);
}

// At Qwen3.5-9B's widths. The reference keeps a state in float64 for each head and chunk, so a
// small card has fewer heads.
void add_real_delta_cases(CaseTable& table, int64_t tokens) {
  constexpr int64_t most_key_heads = 16;
  const int64_t key_heads = std::min(divide_up(tokens, 64), most_key_heads);
  const DeltaHeads heads{key_heads, 2 * key_heads, 128, 128};
  const int64_t channels = 2 * heads.key_width() + heads.value_width();
  const int64_t rows = divide_up(tokens, 4);
  const PackedTile tile{rows, 131'072, {2 * rows / 3}};
  const Sequences sequences{divide_up(tokens, 256)};
  const Extent rates{tokens, heads.value_heads};
  const RunsCase of_gates{rows, 16, 256, {0, 256}, 512, {256, 512}};
  table.add("convert_runs", with_values(delta_cases::convert_runs, of_gates, narrow, narrow));
  add_convolution(table, {tile, channels, 4}, narrow, narrow);
  table.add("decode_convolution",
            with_values(delta_cases::decode_convolution, Extent{sequences.count, channels}, 4,
                        narrow, narrow));
  table.add("delta_rates", with_values(delta_cases::delta_rates, rates, narrow, narrow));
  table.add("delta_rates_backward",
            with_values(delta_cases::delta_rates_backward, rates, narrow, narrow, false));
  table.add("add_head_products", with_values(delta_cases::add_head_products, heads, false));
  add_rule(table, {tile, heads, Fading::slow}, narrow);
  if (key_heads == most_key_heads) {  // With so many heads, a GPU takes two chunks at a time.
    const DeltaHeads many{1, DeltaSteps::most_matrices / 2, 4, 4};
    add_rule(table, {{2 * DeltaSteps::chunk_tokens + 5, 7}, many, Fading::slow}, wide);
  }
  table.add("decode_delta_rule",
            with_values(delta_cases::decode_delta_rule, sequences, heads, narrow));
}

}  // namespace longtune
