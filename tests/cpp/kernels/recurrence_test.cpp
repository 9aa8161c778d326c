// The plain forms are the reference of every back end. Here, in float64, they are themselves held
// to the definitions in delta_rule.h, a token at a time and with PyTorch's own gradients.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "backend/torch/torch_kernels.h"

namespace longtune {
namespace {

// Of a contiguous tensor, with its last dimension as the columns.
Tensor matrix_of(const at::Tensor& values) {
  return Tensor::on_host(values.data_ptr(), DType::float64, values.numel() / values.size(-1),
                         values.size(-1));
}

Tensor column_of(const std::vector<int32_t>& indices) {
  return Tensor::on_host(indices.data(), DType::int32, std::ssize(indices), 1);
}

at::Tensor unwritten_like(const at::Tensor& values) {
  return at::full(values.sizes(), NAN, at::kDouble);
}

at::Tensor copy_of(const at::Tensor& values) { return values.detach().clone(); }

testing::AssertionResult agree(const at::Tensor& actual, const at::Tensor& expected) {
  const auto error = (actual.flatten() - expected.flatten()).abs().max().item<double>();
  if (error <= 1e-12) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "they differ by " << error;
}

// The positions of a tile that begins at `first`, inside the first of samples with so many tokens
// in the tile.
std::vector<int32_t> positions_from(int32_t first, const std::vector<int32_t>& lengths) {
  std::vector<int32_t> positions;
  for (const int32_t length : lengths) {
    for (int32_t at = 0; at < length; ++at) positions.push_back(first + at);
    first = 0;
  }
  return positions;
}

class Definition : public testing::TestWithParam<std::vector<int32_t>> {
 protected:
  static constexpr DeltaHeads heads{2, 4, 6, 5};
  static constexpr int64_t taps = 4;
  static constexpr int64_t channels = 3;

  at::Tensor drawn(at::IntArrayRef shape, double low = -1, double high = 1) const {
    return at::rand(shape, generator_, at::kDouble) * (high - low) + low;
  }

  at::Tensor leaf(at::IntArrayRef shape) const { return drawn(shape).requires_grad_(); }

  at::Tensor unit_keys() const {
    const at::Tensor keys = drawn({tokens_, heads.key_heads, heads.key_dim});
    return (keys / keys.norm(2, -1, /*keepdim=*/true)).flatten(1).requires_grad_();
  }

  // One head hardly forgets, one soon does, and one now and then forgets everything.
  at::Tensor drawn_rates() const {
    const at::Tensor log_decays = drawn({tokens_, heads.value_heads}, -1, 0);
    log_decays.select(1, 0).mul_(1e-6);
    log_decays.select(1, 1).mul_(0.05);
    log_decays.select(1, 2).mul_(1e-6).slice(0, 5, tokens_, 23).fill_(-1e4);
    return at::cat({drawn({tokens_, heads.value_heads}, 0, 1), log_decays}, 1).requires_grad_();
  }

  DeltaInputs rule_inputs() const {
    return {{matrix_of(queries_), matrix_of(keys_), matrix_of(values_), matrix_of(rates_)},
            heads,
            column_of(positions_)};
  }

  // Takes `state` past one token, and returns the token's output.
  at::Tensor rule_step(at::Tensor& state, int64_t token) const {
    const auto of_value_heads = [&](const at::Tensor& rows) {
      return rows[token]
          .view({heads.key_heads, heads.key_dim, 1})
          .repeat_interleave(heads.value_heads / heads.key_heads, 0);
    };
    const at::Tensor key = of_value_heads(keys_);
    const at::Tensor value = values_[token].view({heads.value_heads, 1, heads.value_dim});
    const at::Tensor rates = rates_[token].view({2, heads.value_heads, 1, 1});
    state = state * (positions_[token] == 0 ? 0 : 1) * rates[1].exp();
    state = state + key * (rates[0] * (value - (state * key).sum(1, /*keepdim=*/true)));
    return (state * of_value_heads(queries_)).sum(1).flatten();
  }

  // The outputs, and the last state.
  std::pair<at::Tensor, at::Tensor> recurrence() const {
    at::Tensor state = state_;
    std::vector<at::Tensor> outputs;
    outputs.reserve(tokens_);
    for (int64_t token = 0; token < tokens_; ++token) outputs.push_back(rule_step(state, token));
    return {at::stack(outputs), state};
  }

  at::Tensor convolution() const {
    const at::Tensor rows = at::cat({history_, x_});
    std::vector<at::Tensor> outputs;
    for (int64_t token = 0; token < tokens_; ++token) {
      at::Tensor sum = 0 * rows[0];
      for (int64_t back = 0; back < taps && back <= positions_[token]; ++back)
        sum = sum + weight_.select(1, taps - 1 - back) * rows[taps - 1 + token - back];
      outputs.push_back(at::silu(sum));
    }
    return at::stack(outputs);
  }

  TorchKernels kernels_{c10::kCPU};
  at::Generator generator_ = at::detail::createCPUGenerator(1);
  std::vector<int32_t> positions_ = GetParam();
  int64_t tokens_ = std::ssize(positions_);
  at::Tensor queries_ = leaf({tokens_, heads.key_width()});
  at::Tensor keys_ = unit_keys();
  at::Tensor values_ = leaf({tokens_, heads.value_width()});
  at::Tensor rates_ = drawn_rates();
  at::Tensor state_ = leaf({heads.value_heads, heads.key_dim, heads.value_dim});
  at::Tensor x_ = leaf({tokens_, channels});
  at::Tensor history_ = leaf({taps - 1, channels});
  at::Tensor weight_ = leaf({channels, taps});
};

TEST_P(Definition, OfTheRuleAndItsMap) {
  const auto [outputs, last] = recurrence();
  const at::Tensor out = unwritten_like(outputs);
  const at::Tensor state = copy_of(state_);
  kernels_.delta_rule(matrix_of(out), matrix_of(state), rule_inputs());
  EXPECT_TRUE(agree(out, outputs));
  EXPECT_TRUE(agree(state, last));

  const at::Tensor matrix = unwritten_like(drawn({heads.state_rows(), heads.key_dim}));
  const at::Tensor mapped = unwritten_like(last);
  kernels_.delta_rule_map({matrix_of(matrix), matrix_of(mapped)}, rule_inputs());
  kernels_.add_head_products(matrix_of(mapped), matrix_of(matrix), matrix_of(state_),
                             heads.value_heads);
  EXPECT_TRUE(agree(mapped, last));
}

TEST_P(Definition, OfTheRulesGradients) {
  const auto [outputs, last] = recurrence();
  const at::Tensor d_out = drawn(outputs.sizes());
  const at::Tensor d_last = drawn(last.sizes());
  ((outputs * d_out).sum() + (last * d_last).sum()).backward();
  const std::array inputs{queries_, keys_, values_, rates_};
  const std::array d_inputs{unwritten_like(queries_), unwritten_like(keys_),
                            unwritten_like(values_), unwritten_like(rates_)};
  const at::Tensor d_state = copy_of(d_last);
  kernels_.delta_rule_backward({matrix_of(d_inputs[0]), matrix_of(d_inputs[1]),
                                matrix_of(d_inputs[2]), matrix_of(d_inputs[3])},
                               matrix_of(d_state), matrix_of(d_out), matrix_of(state_),
                               rule_inputs());
  for (size_t index = 0; index < inputs.size(); ++index)
    EXPECT_TRUE(agree(d_inputs.at(index), inputs.at(index).grad())) << index;
  EXPECT_TRUE(agree(d_state, state_.grad()));

  const at::Tensor alone = copy_of(d_last);
  kernels_.delta_state_backward(matrix_of(alone), matrix_of(d_out), rule_inputs());
  EXPECT_TRUE(agree(alone, state_.grad()));

  // As on a ring, where the last state's gradient is not known yet.
  const at::Tensor matrix = unwritten_like(drawn({heads.state_rows(), heads.key_dim}));
  kernels_.delta_rule_map({matrix_of(matrix), matrix_of(alone)}, rule_inputs());
  kernels_.delta_state_backward(matrix_of(alone.zero_()), matrix_of(d_out), rule_inputs());
  kernels_.add_head_products(matrix_of(alone), transposed(matrix_of(matrix)), matrix_of(d_last),
                             heads.value_heads);
  EXPECT_TRUE(agree(alone, state_.grad()));
}

TEST_P(Definition, OfTheConvolution) {
  const at::Tensor outputs = convolution();
  const at::Tensor d_out = drawn(outputs.sizes());
  outputs.backward(d_out);
  const ConvolutionInputs in{matrix_of(x_), matrix_of(history_), matrix_of(weight_),
                             column_of(positions_)};
  const at::Tensor out = unwritten_like(x_);
  const at::Tensor d_x = unwritten_like(x_);
  const at::Tensor d_history = unwritten_like(history_);
  const at::Tensor d_weight = copy_of(weight_);
  kernels_.convolve(matrix_of(out), in);
  kernels_.convolve_backward(matrix_of(d_x), matrix_of(d_history), matrix_of(d_weight),
                             matrix_of(d_out), in);
  EXPECT_TRUE(agree(out, outputs));
  EXPECT_TRUE(agree(d_x, x_.grad()));
  EXPECT_TRUE(agree(d_history, history_.grad()));
  EXPECT_TRUE(agree(d_weight, weight_ + weight_.grad()));
}

TEST_P(Definition, OfTheRates) {
  const at::Tensor x = drawn({tokens_, 2 * channels}, -30, 30).requires_grad_();
  const at::Tensor weights = leaf({2, channels});
  const at::Tensor expected =
      at::cat({x.slice(1, 0, channels).sigmoid(),
               -weights[0].exp() * (x.slice(1, channels) + weights[1]).exp().log1p()},
              1);
  const at::Tensor d_rates = drawn(x.sizes()) / tokens_;
  expected.backward(d_rates);
  const auto rows_of = [](const at::Tensor& both) {
    return DecayWeights{matrix_of(both[0]), matrix_of(both[1])};
  };
  const at::Tensor rates = unwritten_like(x);
  const at::Tensor d_x = unwritten_like(x);
  const at::Tensor d_weights = copy_of(weights);
  kernels_.delta_rates(matrix_of(rates), matrix_of(x), rows_of(weights));
  kernels_.delta_rates_backward(matrix_of(d_x), rows_of(d_weights), matrix_of(d_rates),
                                matrix_of(x), rows_of(weights));
  EXPECT_TRUE(agree(rates, expected));
  EXPECT_TRUE(agree(d_x, x.grad()));
  EXPECT_TRUE(agree(d_weights, weights + weights.grad()));
}

// One sequence, in the second of two slots.
TEST_P(Definition, OfDecoding) {
  const std::vector<int32_t> slot{1};
  const at::Tensor states = copy_of(state_).view({1, -1}).repeat({2, 1});
  const at::Tensor histories = copy_of(history_).view({1, -1}).repeat({2, 1});
  const at::Tensor out = unwritten_like(values_);
  const at::Tensor convolved = unwritten_like(x_);
  for (int64_t token = 0; token < tokens_; ++token) {
    const auto row = [&](const at::Tensor& rows) { return matrix_of(rows[token]); };
    const Tensor position = column_of(positions_).slice({token, token + 1});
    kernels_.decode_delta_rule(
        row(out), matrix_of(states),
        {{row(queries_), row(keys_), row(values_), row(rates_)}, heads, position}, column_of(slot));
    kernels_.decode_convolution(row(convolved),
                                {row(x_), matrix_of(histories), matrix_of(weight_), position},
                                column_of(slot));
  }
  const auto [outputs, last] = recurrence();
  EXPECT_TRUE(agree(out, outputs));
  EXPECT_TRUE(agree(states, at::stack({state_, last})));
  EXPECT_TRUE(agree(convolved, convolution()));
  EXPECT_TRUE(agree(histories, at::cat({history_, at::cat({history_, x_}).slice(0, tokens_)})));
}

INSTANTIATE_TEST_SUITE_P(, Definition,
                         testing::Values(positions_from(0, {1}), positions_from(2, {1}),
                                         positions_from(1, {135}),
                                         positions_from(7, {20, 1, 2, 3, 38, 63, 4})));

}  // namespace
}  // namespace longtune
