#include <bit>
#include <cmath>

#include "kernels/kernel_test.h"

namespace longtune {
namespace {

TEST_P(Kernel, EveryCaseOfTheTable) {
  for (const NamedCase& test : kernel_cases(Coverage::tests)) {
    SCOPED_TRACE(test.kernel);
    check(test.run);
  }
}

TEST_P(Kernel, ConvertRoundsToNearestEven) {
  // Ties below an even and an odd neighbour, values next to them, a carry into the exponent, one
  // into infinity, and a NaN that a carry would turn into zero.
  static constexpr std::array<uint32_t, 9> bits{0x3F808000, 0x3F818000, 0xBF808000,
                                                0x3F807FFF, 0x3F808001, 0x3FFF8000,
                                                0x7F7FFFFF, 0xFF800000, 0x7FFFFFFF};
  check([](Trial& trial) {
    const Tensor out = trial.output(DType::bfloat16, {2, 67}, exact);
    trial.kernels().convert(out, trial.input(wide, {2, 67}, [](int64_t row, int64_t column) {
      return std::bit_cast<float>(bits.at((row + column) % bits.size()));
    }));
  });
}

TEST_P(Kernel, ConvertKeepsSubnormalFloat16) {
  check([](Trial& trial) {
    const Tensor out = trial.output(wide, {2, 67}, exact);
    trial.kernels().convert(out, trial.input(DType::float16, {2, 67}, trial.random(-1e-4, 1e-4)));
  });
}

// Rows of `runs` runs of `width`.
struct Norm {
  int64_t rows;
  int64_t runs;
  int64_t width;

  Extent shape() const { return {rows, runs * width}; }
};

constexpr std::array<Norm, 6> norms{
    {{1, 1, 1}, {65, 1, 63}, {3, 1, 65}, {63, 3, 6}, {5, 2, 64}, {67, 1, 521}}};
constexpr double epsilon = 0.01;  // large enough to matter

TEST_P(Kernel, RmsNormBackwardInPlace) {
  for (const Norm& norm : norms) {
    for (const DType dtype : activation_types) {
      for (const bool frozen : {false, true}) {
        check([&](Trial& trial) {
          const Tensor d_x = trial.updated(dtype, norm.shape(), {norm.width, 2});
          const Tensor d_weight =
              frozen ? Tensor{}
                     : trial.updated(wide, {1, norm.width}, random_walk(norm.rows * norm.runs));
          const Tensor x = trial.input(dtype, norm.shape());
          trial.kernels().rms_norm_backward(
              d_x, d_weight, d_x, x, trial.input(wide, {1, norm.width}), {epsilon}, Write::assign);
        });
      }
    }
  }
}

// PyTorch's GELU cubes its argument, which must not overflow.
TEST_P(Kernel, GatesSaturate) {
  for (const Gate gate : {Gate::silu, Gate::gelu_tanh}) {
    const double huge = gate == Gate::silu ? 1e30 : 1e12;
    const std::array gates{-huge, -1e4, -110.0, -88.0, 88.0, 110.0, 1e4, huge};
    check([&](Trial& trial) {
      const Values up = trial.random();
      const Tensor gate_up = trial.input(wide, {8, 34}, [&](int64_t row, int64_t column) {
        return column < 17 ? gates.at(row) : up(row, column);
      });
      trial.kernels().gated_activation(trial.output(wide, {8, 17}, formula), gate_up, gate);
      const Tensor d_gate_up = trial.output(wide, {8, 34}, formula);
      trial.kernels().gated_activation_backward(d_gate_up, trial.input(wide, {8, 17}), gate_up,
                                                gate);
    });
  }
}

int64_t sample_of(int64_t row) { return row / 5 * 100'003; }
int64_t position_of(int64_t row) { return 1'000'000 + row % 5; }

TEST_P(Kernel, DropoutFollowsItsDefinition) {
  for (const double probability : {0.0, 0.5, 0.875}) {
    const Dropout dropout{probability, 0xC0FFEE42};
    const Extent shape{67, 131};
    const auto results = run_on_subject([&](Trial& trial) {
      const Tensor out = trial.output(wide, shape, exact);
      const Tensor in = trial.input(wide, shape, constant(1 - probability));
      const Tensor samples = trial.indices(shape.rows, sample_of);
      const Tensor positions = trial.indices(shape.rows, position_of);
      trial.kernels().dropout(out, in, samples, positions, dropout, Write::assign);
    });
    std::vector<double> kept;
    for (int64_t row = 0; row < shape.rows; ++row) {
      const uint32_t key = dropout.token_key(sample_of(row), position_of(row));
      for (uint32_t column = 0; column < shape.columns; ++column) {
        kept.push_back(dropout.keeps(key, column) ? 1 : 0);
      }
    }
    EXPECT_EQ(results.front().values, kept);
  }
}

}  // namespace
}  // namespace longtune
