#include "backend/trial/self_test_cases.h"

#include <array>
#include <cmath>

namespace longtune {
namespace {

constexpr DType narrow = DType::bfloat16;
constexpr DType wide = DType::float32;
constexpr int64_t tokens = 37;
constexpr int64_t head_dim = 64;
constexpr Extent tile{tokens, 9 * head_dim};
constexpr Extent one_row{1, tile.columns};
constexpr double epsilon = 1e-5;

// A false alarm would stop a sound card, and a fault is rarely small. So these allow for sums in
// any order, and for the rounding of tensor cores.
constexpr Sum in_float32{4096, 16};
constexpr Sum through_bfloat16{4096, 1, 2};

Tensor every_third(Trial& trial) {
  return trial.indices(tokens, [](int64_t row) { return 3 * row % 11; });
}

std::vector<NamedCase> elementwise_cases() {
  return {
      {"fill", [](Trial& t) { t.kernels().fill(t.output(narrow, tile, exact), 3); }},
      {"convert",
       [](Trial& t) {
         for (const DType from : {wide, DType::float16}) {
           const Tensor in = t.input(from, tile);
           t.kernels().convert(t.output(narrow, tile, exact), in);
         }
       }},
      {"add",
       [](Trial& t) {
         const Tensor in = t.input(narrow, tile);
         t.kernels().add(t.updated(wide, tile, in_float32), in);
       }},
      {"add_bias",
       [](Trial& t) {
         const Tensor bias = t.input(narrow, one_row);
         t.kernels().add_bias(t.updated(narrow, tile, in_float32), bias);
       }},
      {"scale_rows",
       [](Trial& t) {
         const Tensor factors = t.input(DType::float32, {tokens, 1});
         t.kernels().scale_rows(t.updated(wide, tile, in_float32), factors);
       }},
      {"gather_rows",
       [](Trial& t) {
         t.kernels().gather_rows(t.output(narrow, tile, exact), t.input(narrow, tile),
                                 every_third(t));
       }},
      {"scatter_add_rows",
       [](Trial& t) {
         t.kernels().scatter_add_rows(t.updated(wide, tile, in_float32), t.input(narrow, tile),
                                      every_third(t), 6);
         const Tensor reversed = t.indices(tokens, [](int64_t row) { return tokens - 1 - row; });
         t.kernels().scatter_add_rows(t.updated(narrow, tile, in_float32), t.input(narrow, tile),
                                      reversed, -1);
       }},
      {"scatter_rows",
       [](Trial& t) {
         const Tensor odd = t.indices(tokens, [](int64_t row) { return 2 * row + 1; });
         t.kernels().scatter_rows(t.updated(narrow, {2 * tokens, tile.columns}, exact),
                                  t.input(narrow, tile), odd);
       }},
  };
}

std::vector<NamedCase> activation_cases() {
  return {
      {"swiglu",
       [](Trial& t) {
         t.kernels().swiglu(t.output(narrow, tile, in_float32),
                            t.input(narrow, {tokens, 2 * tile.columns}, t.random(-6, 6)));
       }},
      {"swiglu_backward",
       [](Trial& t) {
         const Extent both{tokens, 2 * tile.columns};
         t.kernels().swiglu_backward(t.output(narrow, both, in_float32), t.input(narrow, tile),
                                     t.input(narrow, both, t.random(-6, 6)));
       }},
      {"dropout",
       [](Trial& t) {
         const Tensor positions = t.indices(tokens, [](int64_t row) { return 1000 * row; });
         for (const Write write : {Write::assign, Write::add}) {
           t.kernels().dropout(t.destination(narrow, tile, in_float32, write),
                               t.input(narrow, tile), every_third(t), positions, {0.3, 12345, 77},
                               write);
         }
       }},
  };
}

std::vector<NamedCase> norm_and_rotary_cases() {
  constexpr Extent table{tokens, head_dim};
  return {
      {"rms_norm",
       [](Trial& t) {
         for (const int64_t width : {tile.columns, head_dim}) {
           t.kernels().rms_norm(t.output(narrow, tile, in_float32), t.input(narrow, tile),
                                t.input(narrow, {1, width}), epsilon);
         }
       }},
      {"rms_norm_backward",
       [](Trial& t) {
         for (const int64_t width : {tile.columns, head_dim}) {
           t.kernels().rms_norm_backward(t.updated(narrow, tile, in_float32),
                                         t.updated(wide, {1, width}, in_float32),
                                         t.input(narrow, tile), t.input(narrow, tile),
                                         t.input(narrow, {1, width}), epsilon, Write::add);
           t.kernels().rms_norm_backward(t.output(narrow, tile, in_float32), {},
                                         t.input(narrow, tile), t.input(narrow, tile),
                                         t.input(narrow, {1, width}), epsilon, Write::assign);
         }
       }},
      {"add_and_norm",
       [](Trial& t) {
         t.kernels().add_and_norm(t.output(narrow, tile, through_bfloat16),
                                  t.updated(narrow, tile, in_float32), t.input(narrow, tile),
                                  t.input(narrow, one_row), epsilon);
       }},
      {"rotary_table",
       [=](Trial& t) {
         t.kernels().rotary_table(t.output(wide, table, formula),
                                  t.indices(tokens, [](int64_t row) { return 30011 * row; }),
                                  t.input(DType::float64, {1, head_dim / 2}, t.random(0, 1)), 1.25);
       }},
      {"rotate",
       [=](Trial& t) {
         const Tensor x = t.updated(narrow, tile, in_float32);
         t.kernels().rotate(x, x, t.input(wide, table), Direction::forward);
         t.kernels().rotate(t.output(narrow, tile, in_float32), t.input(wide, tile),
                            t.input(wide, table), Direction::backward);
       }},
      {"norm_and_rotate",
       [=](Trial& t) {
         t.kernels().norm_and_rotate(t.output(narrow, tile, {4096, 4, 1}), t.input(narrow, tile),
                                     t.input(narrow, {1, head_dim}), epsilon, t.input(wide, table));
       }},
  };
}

// The four products of a linear module.
void gemm_case(Trial& t, int64_t rows) {
  const Extent inputs{rows, tile.columns};
  const Extent weight{200, inputs.columns};
  const Extent outputs{rows, weight.rows};
  const Tensor x = t.input(narrow, inputs);
  const Tensor w = t.input(narrow, weight);
  const Tensor d_y = t.input(narrow, outputs);
  Kernels& kernels = t.kernels();
  kernels.gemm(t.output(narrow, outputs, through_bfloat16), x, transposed(w), Write::assign, 1);
  kernels.gemm(t.output(wide, outputs, in_float32), x, transposed(w), Write::assign, 1);
  kernels.gemm(t.updated(narrow, inputs, {4096, 4, 2}), d_y, w, Write::add, 2);
  kernels.gemm(t.updated(wide, weight, in_float32), transposed(d_y), x, Write::add, 0.5);
}

std::vector<NamedCase> training_cases() {
  constexpr Extent values{1, 40003};
  return {
      {"add_column_sums",
       [](Trial& t) {
         t.kernels().add_column_sums(t.updated(wide, one_row, in_float32), t.input(narrow, tile));
         t.kernels().add_column_sums(t.updated(wide, {1, 1}, in_float32), t.input(wide, {999, 1}));
       }},
      {"add_squares",
       [=](Trial& t) {
         t.kernels().add_squares(t.updated(wide, {1, 1}, in_float32), t.input(wide, values));
       }},
      {"cross_entropy",
       [](Trial& t) {
         const Extent logits{tokens, 5000};
         t.kernels().cross_entropy(
             t.output(wide, {tokens, 1}, in_float32), t.output(narrow, logits, {4096, 0.01}),
             t.input(wide, logits, t.random(-9, 9)), every_third(t), t.input(wide, {tokens, 1}));
       }},
      {"optimize",
       [=](Trial& t) {
         for (const OptimizerKind rule :
              {OptimizerKind::adamw, OptimizerKind::rmsprop, OptimizerKind::sgd}) {
           Moments moments;
           if (rule == OptimizerKind::adamw) moments.mean = t.updated(wide, values, in_float32);
           if (rule != OptimizerKind::sgd)
             moments.square = t.updated(wide, values, in_float32, t.random(1, 2));
           t.kernels().optimize(t.updated(wide, values, in_float32), moments, t.input(wide, values),
                                {rule, 3, 0.5, 0.25, 0.1});
         }
       }},
      {"gemm", [](Trial& t) { gemm_case(t, tokens); }},
      {"gemm", [](Trial& t) { gemm_case(t, 1); }},  // cuBLAS has other kernels for a vector.
  };
}

// Forward and backward over a block with this mask, and over a second that every query sees.
struct AttentionCase {
  int64_t queries;
  int64_t keys;
  Mask mask;
  int64_t size = head_dim;

  void operator()(Trial& t) const {
    constexpr int64_t heads = 4;
    constexpr Sum gradient{4096, 4, 4};
    const Extent by_query{queries, heads * size};
    const Tensor q = t.input(narrow, by_query, t.random(-3, 3));
    const auto block = [&](int64_t count, Mask seen) {  // Keys and values share rows, as in a run.
      const int64_t width = heads / 2 * size;
      const Tensor both = t.input(narrow, {count, 2 * width});
      return AttentionInputs{q,
                             both.slice_columns({0, width}),
                             both.slice_columns({width, 2 * width}),
                             size,
                             1 / std::sqrt(size),
                             seen};
    };
    const std::array blocks{block(keys, mask), block(3, {})};
    AttentionOutputs merged{t.updated(wide, by_query, through_bfloat16, constant(0)),
                            t.updated(wide, {queries, heads}, in_float32, constant(-HUGE_VAL))};
    for (const AttentionInputs& inputs : blocks) t.kernels().attention(merged, inputs);

    // The reference cannot round its own outputs to bfloat16, so both get other, equal ones.
    merged.values = t.input(narrow, by_query);
    const Extent by_key{keys, blocks[0].keys.columns()};
    t.kernels().attention_backward(
        {t.updated(wide, by_query, gradient), t.updated(wide, by_key, gradient),
         t.updated(wide, by_key, gradient)},
        t.input(narrow, by_query), merged, blocks[0]);
  }
};

void decode_case(Trial& t, std::vector<Span> seen) {
  const Extent by_query{std::ssize(seen), 4 * head_dim};
  const Tensor both = t.input(narrow, {400, 4 * head_dim});
  t.kernels().decode_attention(
      t.output(narrow, by_query, in_float32),
      {t.input(narrow, by_query, t.random(-3, 3)), both.slice_columns({0, 2 * head_dim}),
       both.slice_columns({2 * head_dim, 4 * head_dim}), head_dim, 0.125},
      seen);
}

std::vector<NamedCase> attention_cases() {
  // More samples than one call of flash attention takes, some of one token.
  static const auto boundaries = [] {
    std::array<int32_t, 41> ends{};
    for (size_t sample = 1; sample < ends.size(); ++sample) {
      ends.at(sample) =
          ends.at(sample - 1) + (sample == 7 ? 140 : 1 + static_cast<int>(sample % 3));
    }
    return ends;
  }();
  const int64_t packed = boundaries.back();
  return {
      {"decode_attention",
       [](Trial& t) {
         decode_case(t, {{0, 1}, {5, 75}});
       }},
      {"decode_attention",
       [](Trial& t) {
         decode_case(t, {{3, 390}, {390, 392}});
       }},
      {"merge_attention", AttentionCase{tokens, 50, {}}, "attention"},
      {"attention", AttentionCase{150, 150, {.right = 0}, 128}},
      {"attention", AttentionCase{150, 70, {}}},
      {"attention", AttentionCase{1, 70, {}}},
      {"attention", AttentionCase{150, 150, {.left = 20, .right = 0}}},
      {"attention", AttentionCase{60, 150, {.left = 30}}},
      {"attention", AttentionCase{60, 150, {.right = 0}}},
      {"attention", AttentionCase{150, 150, {.left = 20, .right = 20}}},
      {"attention", AttentionCase{packed, packed, {.right = 0, .boundaries = boundaries}}},
      {"attention", AttentionCase{packed, packed, {20, 0, boundaries}}},
      {"attention", AttentionCase{packed, packed, {.boundaries = boundaries}}},
  };
}

}  // namespace

std::vector<NamedCase> self_test_cases() {
  std::vector<NamedCase> all;
  for (const auto& cases : {elementwise_cases(), activation_cases(), norm_and_rotary_cases(),
                            training_cases(), attention_cases()}) {
    all.insert(all.end(), cases.begin(), cases.end());
  }
  return all;
}

}  // namespace longtune
