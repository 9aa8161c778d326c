#include <algorithm>
#include <numeric>

#include "backend/trial/case_table.h"

namespace longtune {
namespace {

// Each of so many tokens chooses some of the experts.
struct Routing {
  int64_t tokens;
  int64_t experts;
  int64_t chosen;

  Extent logits() const { return {tokens, experts}; }
  Extent choices() const { return {tokens, chosen}; }
};

// A matrix whose rows have so many gates.
struct Gated {
  Extent shape;
  int64_t gates;
};

// Indices that the kernel must leave as they are, or must write if they are -1.
Tensor contiguous_indices(Trial& t, Extent shape, const std::function<int64_t(int64_t)>& index) {
  const auto values = [&](int64_t /*row*/, int64_t at) { return static_cast<double>(index(at)); };
  return t.updated(DType::int32, {1, shape.rows * shape.columns}, exact, values)
      .reshaped(shape.rows, shape.columns);
}

// Different experts for a token, in no order. The last are seldom chosen, or never.
Tensor some_choices(Trial& t, Routing routing) {
  const Values any = t.random(0, 1);
  return contiguous_indices(t, routing.choices(), [&](int64_t choice) {
    const int64_t token = choice / routing.chosen;
    const double skew = std::pow(any(token, 0), 4) * static_cast<double>(routing.experts);
    return (static_cast<int64_t>(skew) + (choice + token) % routing.chosen) % routing.experts;
  });
}

namespace expert_cases {

void sigmoid_gate(Trial& t, Gated gated, DType type) {
  const Tensor gates = t.input(type, {gated.shape.rows, gated.gates}, t.random(-6, 6));
  const Tensor out = t.output(type, gated.shape, t.bound(formula));
  t.kernels().sigmoid_gate(out, t.input(type, gated.shape), gates);
  const Tensor in_place = t.updated(type, gated.shape, t.bound(formula));
  t.kernels().sigmoid_gate(in_place, in_place, gates);
}

void sigmoid_gate_backward(Trial& t, Gated gated, DType type) {
  const Extent of_gates{gated.shape.rows, gated.gates};
  const Tensor d_x = t.updated(type, gated.shape, t.bound(formula));
  const Tensor d_gates =
      t.output(type, of_gates, t.bound(random_walk(gated.shape.columns / gated.gates)));
  const Tensor x = t.input(type, gated.shape);
  t.kernels().sigmoid_gate_backward(d_x, d_gates, d_x, x, t.input(type, of_gates, t.random(-6, 6)));
}

// Logits are multiples of 1/4, so that many are equal. One row is all equal.
void choose_experts(Trial& t, Routing routing) {
  const Tensor choices = t.updated(DType::int32, routing.choices(), exact, constant(-1));
  const Values logit = [any = t.random(-8, 8)](int64_t row, int64_t expert) {
    return row == 2 || (row + expert) % 11 == 5 ? -HUGE_VAL : std::ceil(any(row, expert)) / 4 + 3;
  };
  t.kernels().choose_experts(choices, t.input(wide, routing.logits(), logit));
}

void weigh_experts(Trial& t, Routing routing, bool normalizes) {
  const Sum sum = t.bound({routing.experts, 0}, {4096, 0});
  const Tensor weights = t.output(wide, routing.choices(), sum);
  const Tensor logits = t.updated(wide, routing.logits(), sum, t.random(-3, 3));
  t.kernels().weigh_experts(weights, logits, logits, some_choices(t, routing), normalizes);
}

void weigh_experts_backward(Trial& t, Routing routing, DType type, bool normalizes,
                            bool is_balanced) {
  const Tensor d_logits = t.output(type, routing.logits(), t.bound({routing.experts}));
  const Tensor d_weights = t.input(wide, routing.choices());
  const Tensor d_probabilities = is_balanced ? t.input(wide, routing.logits()) : Tensor{};
  const double mean = 1 / static_cast<double>(routing.experts);
  const Tensor probabilities = t.input(wide, routing.logits(), t.random(mean / 10, 2 * mean));
  t.kernels().weigh_experts_backward(d_logits, d_weights, d_probabilities, probabilities,
                                     some_choices(t, routing), normalizes);
}

// Owners come back after others, and one has no rows.
void add_expert_loads(Trial& t, Routing routing, bool has_owners) {
  const Tensor loads = t.updated(wide, {4, 2 * routing.experts}, t.bound({routing.tokens}));
  const Tensor probabilities = t.input(wide, routing.logits(), t.random(0, 1));
  const auto owner = [](int64_t row) { return 3 - (row + 6) / 7 % 3; };
  const Tensor owners = has_owners ? t.indices(routing.tokens, owner) : Tensor{};
  t.kernels().add_expert_loads(loads, probabilities, some_choices(t, routing), owners);
}

void sort_choices(Trial& t, Routing routing) {
  const auto unwritten = [&](Extent shape) {
    return contiguous_indices(t, shape, [](int64_t /*at*/) { return -1; });
  };
  const Extent rows{routing.tokens * routing.chosen, 1};
  const SortedChoices sorted{unwritten({routing.experts + 1, 1}), unwritten(rows), unwritten(rows),
                             unwritten(rows), unwritten(routing.choices())};
  t.kernels().sort_choices(sorted, some_choices(t, routing));
}

void sum_chosen_rows(Trial& t, Extent shape, int64_t chosen, DType type, Write write) {
  const int64_t count = shape.rows * chosen;
  const Tensor out = t.destination(type, shape, t.bound(random_walk(chosen)), write);
  const Tensor rows =
      contiguous_indices(t, {shape.rows, chosen}, [&](int64_t at) { return at * 7919 % count; });
  t.kernels().sum_chosen_rows(out, t.input(type, {count, shape.columns}), rows, write);
}

void row_dots(Trial& t, Extent shape, DType type, Write write) {
  const Sum sum = t.bound(random_walk(shape.columns));
  const Tensor out = t.destination(wide, {shape.rows, 1}, sum, write);
  const Tensor a = t.input(type, shape);
  t.kernels().row_dots(out, a, t.input(type, shape), write);
}

}  // namespace expert_cases

// A plain matrix that no row reads holds NaN.
GroupedFactor matrices_of(Trial& t, const GroupedCase& test) {
  const Extent shape{std::ssize(test.sizes) * test.outputs, test.inputs};
  if (!test.format) {
    return {t.input(test.weights, shape, [&, any = t.random()](int64_t row, int64_t column) {
      return test.sizes[row / test.outputs] == 0 ? NAN : any(row, column);
    })};
  }
  const QuantizedPart part{shape, test.format->code, test.format->block, test.first_lead,
                           test.format->lead_of(1, 0, test.inputs)};
  std::vector<int32_t> words;
  const QuantizedMatrix on_host = part.drawn(t, words);
  const QuantizedMatrix codes = placed_in(t, on_host);
  // The reference's x has no narrower type to round the values to, so it gets them rounded.
  const Tensor values = t.input(
      test.dtype, shape, [&](int64_t row, int64_t column) { return on_host.value(row, column); });
  return values.dtype() == DType::float64 ? GroupedFactor{values}
                                          : GroupedFactor{.quantized = codes};
}

void add_grouped_cases(CaseTable& table) {
  const auto add = [&](GroupedCase test) {
    table.add("grouped_gemm", test);
    if (table.coverage != Coverage::tests) return;
    test.dtype = test.weights = wide;
    test.write = test.write == Write::add ? Write::assign : Write::add;
    table.add("grouped_gemm", test);
  };
  const std::vector<int64_t> skewed{0, 1, 70, 0, 3, 25, 0};
  add({skewed, 72, 136, narrow, narrow, Write::assign, 2});
  add({{0, 133, 0}, 40, 72, narrow, narrow, Write::add});
  add({{0, 0}, 16, 24, narrow, narrow, Write::assign, 3});
  add({{1, 0, 2, 1}, 104, 128, narrow});
  // LoRA's two factors, and widths that suit no vector.
  add({skewed, 8, 136, narrow});
  add({skewed, 136, 8, narrow, narrow, Write::add, 1});
  add({{5, 0, 33}, 33, 7, narrow});
  using enum Code;
  for (const auto& [format, inputs, lead] :
       std::initializer_list<std::tuple<Quantization, int, int>>{{{nf4, 64}, 192, 0},
                                                                 {{fp4, 64}, 139, 37},
                                                                 {{fp8, 128, 128}, 160, 64},
                                                                 {{mxfp4, 32}, 160, 0}}) {
    add({{2, 0, 35}, 40, inputs, narrow, narrow, Write::assign, 1, format, lead});
  }
  // With so many rows, and on both sides so many columns, a GPU takes its large tiles.
  table.add("grouped_gemm", GroupedCase{{131, 0}, 136, 104, narrow});
  table.add("grouped_gemm",
            GroupedCase{{0, 67}, 72, 128, narrow, narrow, Write::add, 1, {{nf4, 64}}});
}

}  // namespace

void GroupedCase::operator()(Trial& trial) const {
  const int64_t count = std::ssize(sizes);
  const auto start_of = [&](int64_t group) {
    return std::accumulate(sizes.begin(), sizes.begin() + group, other_rows);
  };
  const int64_t rows = start_of(count) + other_rows;
  const RowGroups groups{contiguous_indices(trial, {count + 1, 1}, start_of), count};
  const GroupedFactor matrices = matrices_of(trial, *this);
  const Tensor x = trial.input(dtype, {rows, inputs});
  const Tensor d_y = trial.input(dtype, {rows, outputs});
  const double scale = write == Write::add ? -0.75 : 1;
  const auto multiply = [&](int64_t columns, Tensor left, const GroupedFactor& right) {
    const Sum on_gpu = dtype == narrow ? Sum{4096, 4, 2} : in_any_order;
    const Sum sum = trial.bound(random_walk(left.columns()), on_gpu);
    trial.kernels().grouped_gemm(trial.destination(dtype, {rows, columns}, sum, write), left, right,
                                 groups, write, scale);
  };
  multiply(outputs, x, transposed(matrices));
  multiply(inputs, d_y, matrices);
  if (format) return;
  const Sum over_rows = trial.bound(random_walk(std::max<int64_t>(std::ranges::max(sizes), 1)));
  trial.kernels().add_grouped_products(trial.updated(wide, {count * outputs, inputs}, over_rows),
                                       d_y, x, groups, scale);
}

void add_expert_cases(CaseTable& table) {
  const Axis<Gated> gated{{{{37, 576}, 1}, {{5, 576}, 9}, {{5, 576}, 576}},
                          {{{1, 1}, 1}, {{67, 521}, 1}, {{3, 195}, 3}, {{5, 65}, 65}}};
  const Axis<Routing> routings{{{37, 128, 8}, {5, 60, 4}},
                               {{1, 1, 1}, {3, 4, 4}, {65, 63, 2}, {67, 65, 7}, {9, 512, 10}}};
  const Axis<Extent> row_shapes{{{37, 576}}, {{1, 1}, {3, 64}, {65, 63}, {19, 521}}};
  const Axis<DType> types{{narrow}, {narrow, wide}};
  const Axis<bool> either{{false, true}};
  const Axis<Write> both_writes{{Write::assign, Write::add}};
  table.add("sigmoid_gate", expert_cases::sigmoid_gate, gated, types);
  table.add("sigmoid_gate_backward", expert_cases::sigmoid_gate_backward, gated, types);
  table.add("choose_experts", expert_cases::choose_experts, routings);
  table.add("weigh_experts", expert_cases::weigh_experts, routings, either);
  table.add("weigh_experts_backward", expert_cases::weigh_experts_backward, routings, types, either,
            either);
  table.add("add_expert_loads", expert_cases::add_expert_loads, routings, either);
  table.add("sort_choices", expert_cases::sort_choices, routings);
  table.add("sum_chosen_rows", expert_cases::sum_chosen_rows, row_shapes,
            Axis<int64_t>{{4}, {1, 3}}, types, both_writes);
  table.add("row_dots", expert_cases::row_dots, row_shapes, types, both_writes);
  add_grouped_cases(table);
}

// At Qwen3-30B-A3B's widths. The reference holds the matrices in float64, so there are only four.
void add_real_expert_cases(CaseTable& table, int64_t tokens) {
  const auto add = [&](const char* kernel, auto run, auto... values) {
    table.add(kernel, with_values(run, values...));
  };
  constexpr int64_t hidden = 2048;
  constexpr int64_t intermediate = 768;
  constexpr int64_t rank = 16;
  const Routing routing{tokens, 128, 8};
  const Extent state{tokens, hidden};
  add("sigmoid_gate", expert_cases::sigmoid_gate, Gated{state, 1}, narrow);
  add("sigmoid_gate_backward", expert_cases::sigmoid_gate_backward, Gated{state, 1}, narrow);
  add("choose_experts", expert_cases::choose_experts, routing);
  add("weigh_experts", expert_cases::weigh_experts, routing, true);
  add("weigh_experts_backward", expert_cases::weigh_experts_backward, routing, narrow, true, true);
  add("add_expert_loads", expert_cases::add_expert_loads, routing, true);
  add("sort_choices", expert_cases::sort_choices, routing);
  add("sum_chosen_rows", expert_cases::sum_chosen_rows, Extent{divide_up(tokens, 4), hidden},
      routing.chosen, narrow, Write::add);
  add("row_dots", expert_cases::row_dots, state, narrow, Write::assign);
  const std::vector<int64_t> sizes{divide_up(tokens, 2), 0, 1, divide_up(tokens, 8)};
  const int64_t outputs = std::min(round_up(tokens, 64), intermediate);
  GroupedCase experts{sizes, outputs, hidden, narrow, narrow, Write::assign, 3};
  table.add("grouped_gemm", experts);
  table.add("grouped_gemm", GroupedCase{sizes, rank, hidden, narrow});
  table.add("grouped_gemm", GroupedCase{sizes, hidden, rank, narrow, narrow, Write::add});
  for (const Quantization format : {Quantization{Code::nf4, 64}, Quantization{Code::mxfp4, 32}}) {
    experts.format = format;
    table.add("grouped_gemm", experts);
  }
}

}  // namespace longtune
