#include <ATen/Context.h>

#include "backend/delta_steps.h"
#include "backend/rehearsal.h"
#include "backend/torch/float32_products.h"
#include "backend/torch/torch_backend.h"
#include "backend/trial/cases.h"
#include "cuda/on_stand_in.h"

namespace longtune {
namespace {

// All four kernels of a tile. The self-test's table has more cases, but none of several pieces.
struct WholeRule {
  int64_t tokens;
  DeltaHeads heads;
  DType type = DType::float32;
  Span second_sample = {};  // The first and the third lie around it.
  double second_scale = 1;  // of all its inputs

  void operator()(Trial& t) const {
    using enum DType;
    const auto drawn = [&](double low, double high) -> Values {
      return [this, any = t.random(low, high)](int64_t row, int64_t column) {
        return any(row, column) * (second_sample.holds({row, row + 1}) ? second_scale : 1);
      };
    };
    const auto input = [&](int64_t width, double limit) {
      return t.input(type, {tokens, width}, drawn(-limit, limit));
    };
    const Sum sum{tokens, 4, type == bfloat16 ? 2 : 0};
    const auto output = [&](int64_t width) { return t.output(type, {tokens, width}, sum); };
    const auto state = [&](int64_t columns) {
      return t.updated(float32, {1, heads.state_rows() * columns}, sum)
          .reshaped(heads.state_rows(), columns);
    };
    const Values rates = [&, any = drawn(0, 1)](int64_t row, int64_t column) {
      return (column < heads.value_heads ? 0.05 : -0.01) * any(row, column);
    };
    const auto position = [&](int64_t row) {
      if (second_sample.empty() || row < second_sample.begin) return row + 1;
      return row - (row < second_sample.end ? second_sample.begin : second_sample.end);
    };
    const double key_limit = 1 / std::sqrt(heads.key_dim);
    const DeltaInputs in{
        {input(heads.key_width(), key_limit), input(heads.key_width(), key_limit),
         input(heads.value_width(), 1), t.input(float32, {tokens, 2 * heads.value_heads}, rates)},
        heads,
        t.indices(tokens, position),
        t.scratch(t.traits().delta_scratch_values(heads, tokens, Direction::backward))};
    const Tensor d_out = input(heads.value_width(), 1);
    const DeltaTokens gradients{output(heads.key_width()), output(heads.key_width()),
                                output(heads.value_width()),
                                t.output(float32, {tokens, 2 * heads.value_heads}, sum)};
    const Tensor first = state(heads.value_dim);
    t.kernels().delta_rule_backward(gradients, state(heads.value_dim), d_out, first, in);
    t.kernels().delta_state_backward(state(heads.value_dim), d_out, in);
    t.kernels().delta_rule_map({state(heads.key_dim), state(heads.value_dim)}, in);
    t.kernels().delta_rule(output(heads.value_width()), first, in);
  }
};

// Of a dry run of the same four.
Tally cost_of_rule(int64_t tokens, const DeltaHeads& heads, const Traits& traits) {
  const auto tensor = [](DType type, int64_t rows, int64_t columns) {
    return Tensor{Space::device, 0, type, rows, columns};
  };
  const Tensor keys = tensor(DType::bfloat16, tokens, heads.key_width());
  const Tensor values = tensor(DType::bfloat16, tokens, heads.value_width());
  const Tensor state = tensor(DType::float32, heads.state_rows(), heads.value_dim);
  const DeltaInputs in{
      {keys, keys, values, tensor(DType::float32, tokens, 2 * heads.value_heads)},
      heads,
      tensor(DType::int32, tokens, 1),
      tensor(DType::float32, 1, traits.delta_scratch_values(heads, tokens, Direction::backward))};
  Rehearsal rehearsal{traits};
  rehearsal.kernels().delta_rule_backward(in, state, values, state, in);
  rehearsal.kernels().delta_state_backward(state, values, in);
  rehearsal.kernels().delta_rule_map(
      {tensor(DType::float32, heads.state_rows(), heads.key_dim), state}, in);
  rehearsal.kernels().delta_rule(values, state, in);
  return rehearsal.tally();
}

class DeltaRule : public OnStandIn {
 protected:
  Results on_gpu(const Case& run) { return run_case(*gpu_, Trial::Form::contiguous, run); }

  void check(const WholeRule& rule) {
    const Results expected = run_case(*make_torch_backend(1), Trial::Form::reference, rule);
    EXPECT_EQ(first_fault(on_gpu(rule), expected), "");
  }

  void check_with_launches(const WholeRule& rule) {
    check(rule);
    const stand_in::Readings& readings = stand_in::readings();
    constexpr int64_t copies_of_guards = 2;
    EXPECT_EQ(readings.fused_launches + readings.float32_batches - copies_of_guards,
              cost_of_rule(rule.tokens, rule.heads, cuda_traits()).launches);
    EXPECT_EQ(readings.peak_temporary_bytes, 0);
  }

  std::unique_ptr<Backend> gpu_ = stand_in::make_backend();
};

TEST_F(DeltaRule, AllocatesNothingAndHasTheLaunchesThatAreCounted) {
  check_with_launches({70, {1, 2, 6, 5}});
}

TEST_F(DeltaRule, ChangesNoBitOfASampleWhenAnotherChanges) {
  WholeRule rule{150, {1, 2, 6, 5}, DType::bfloat16, {40, 70}};
  const Results before = on_gpu(rule);
  rule.second_scale = 0.7;
  const Results after = on_gpu(rule);
  for (size_t tensor = 0; tensor < before.size(); ++tensor) {
    const Extent shape = before[tensor].shape;
    for (int64_t at = 0; at < shape.rows * shape.columns; ++at) {
      const int64_t row = at / shape.columns;
      if (shape.rows == rule.tokens && rule.second_sample.holds({row, row + 1})) continue;
      ASSERT_EQ(before[tensor].values[at], after[tensor].values[at]) << tensor << ", " << at;
    }
  }
}

TEST_F(DeltaRule, IgnoresAndKeepsTheUsersChoiceOfTf32) {
  using enum at::Float32Precision;
  constexpr auto cuda = at::Float32Backend::CUDA;
  constexpr auto matmul = at::Float32Op::MATMUL;
  for (const auto& [choice, type] : {std::pair{TF32, DType::float32}, {NONE, DType::bfloat16}}) {
    at::globalContext().setFloat32Precision(cuda, matmul, choice);
    check({70, {1, 1, 8, 8}, type});
    EXPECT_EQ(at::globalContext().float32Precision(cuda, matmul), choice);
  }
}

TEST_F(DeltaRule, HasPlainFormsWithoutTf32) {
  const Float32Products users_choice{at::Float32Precision::TF32};
  for (const char* kernel :
       {"delta_rule", "delta_rule_map", "delta_rule_backward", "delta_state_backward"}) {
    ASSERT_TRUE(gpu_->stop_fusing(kernel));
  }
  check({70, {1, 2, 6, 5}, DType::float32});
  EXPECT_EQ(stand_in::readings().launched, std::set<std::string>{"longtune_Copy"});
}

using SlowDeltaRule = DeltaRule;

// With so many heads, a piece has two chunks.
constexpr DeltaHeads many_heads{1, DeltaSteps::most_matrices / 3 + 1, 3, 2};
constexpr int64_t piece_tokens = 2 * DeltaSteps::chunk_tokens;

TEST_F(SlowDeltaRule, CarriesItsStatesThroughThreePieces) {
  check_with_launches({2 * piece_tokens + 5, many_heads});
}

TEST_F(SlowDeltaRule, WithSamplesThatEndInAPieceAndAtItsEdge) {
  check({2 * piece_tokens, many_heads, DType::bfloat16, {70, piece_tokens}});
}

TEST(DeltaRuleCost, TheScratchOfQwen27BsHeadsHardlyGrowsWithTheTile) {
  const auto bytes = [](int64_t tile) {
    return cuda_traits().delta_scratch_values({16, 48, 128, 128}, tile, Direction::backward) *
           size_of(DType::float32);
  };
  EXPECT_LT(bytes(2048), 256 << 20);
  EXPECT_LT(bytes(8192), 300 << 20);
}

TEST(DeltaRuleCost, ACpuHasOneLaunchForEachKernelAndNoScoresInMemory) {
  constexpr DeltaHeads heads{16, 32, 128, 128};
  const Tally cpu = cost_of_rule(2048, heads, {});
  const Tally gpu = cost_of_rule(2048, heads, cuda_traits());
  EXPECT_EQ(cpu.launches, 4);
  EXPECT_LT(10 * cpu.kernel_bytes, gpu.kernel_bytes);
  // The recurrence alone reads, writes and queries the state for each token.
  EXPECT_GT(cpu.gemm_operations, 4 * 2 * 3 * 2048 * heads.state_values());
  EXPECT_LT(cpu.gemm_operations, gpu.gemm_operations);
}

}  // namespace
}  // namespace longtune
