#include "backend/trial/trial.h"
#include "cuda/on_stand_in.h"

namespace longtune {
namespace {

// Every kernel of a delta-rule layer that training, or else generation, calls on one tile.
void run_delta_kernels(Trial& t, const DeltaHeads& heads, int64_t tokens, bool learns) {
  constexpr int64_t taps = ConvolutionInputs::most_taps;
  const auto zeros = [&](int64_t rows, int64_t columns, DType type = DType::float32) {
    const Tensor values = t.scratch(rows * columns).bytes_as(type).first(rows * columns);
    t.kernels().fill(values, 0);
    return values.reshaped(rows, columns);
  };
  const int64_t channels = 2 * heads.key_width() + heads.value_width();
  const Tensor x = zeros(tokens, channels, DType::bfloat16);
  const Tensor keys = x.slice_columns({0, heads.key_width()});
  const Tensor values = x.slice_columns({0, heads.value_width()});
  const Tensor indices = t.indices(tokens, [](int64_t row) { return row; });
  const DeltaInputs in{{keys, keys, values, zeros(tokens, 2 * heads.value_heads)}, heads, indices};
  const Tensor state = zeros(heads.state_rows(), heads.value_dim);
  ConvolutionInputs window{x, zeros(taps - 1, channels), zeros(channels, taps), indices};
  Kernels& kernels = t.kernels();
  kernels.convolve(x, window);
  kernels.delta_rule(values, state, in);
  kernels.delta_rule_map({zeros(heads.state_rows(), heads.key_dim), state}, in);
  if (learns) {
    kernels.convolve_backward(x, window.history, window.weight, x, window);
    kernels.delta_state_backward(state, values, in);
    return kernels.delta_rule_backward(in, state, values, state, in);
  }
  window.history = zeros(tokens, (taps - 1) * channels);
  kernels.decode_convolution(x, window, indices);
  kernels.decode_delta_rule(values, zeros(tokens, heads.state_values()), in, indices);
}

using PlainDeltaRule = OnStandIn;

TEST_F(PlainDeltaRule, KeepsWithinItsTemporariesAndNeverWaits) {
  for (const auto& [heads, tokens] :
       std::initializer_list<std::pair<DeltaHeads, int64_t>>{{{1, 2, 128, 128}, 256},
                                                             {{1, 1, 256, 64}, 65},
                                                             {{2, 2, 8, 8}, 192},
                                                             {{1, 1, 256, 256}, 128},
                                                             {{1, 1, 128, 128}, 1},
                                                             {{1, 1, 256, 256}, 17}}) {
    for (const bool learns : {false, true}) {
      stand_in::reset();
      const auto gpu = stand_in::make_backend(/*fused=*/false);
      Trial trial{*gpu, Trial::Form::contiguous};
      run_delta_kernels(trial, heads, tokens, learns);
      EXPECT_EQ(stand_in::readings().host_waits, 0);
      const int64_t planned = gpu->traits().temporary_bytes(
          {.shapes = {.delta_heads = heads}, .tile_tokens = tokens, .learns = learns});
      const int64_t taken = stand_in::readings().peak_temporary_bytes;
      EXPECT_LE(taken, planned) << tokens;
      // The plan takes both dimensions to be the larger one.
      EXPECT_GE(taken, planned / (heads.key_dim == heads.value_dim ? 2 : 4)) << tokens;
      gpu->finish();
      EXPECT_EQ(stand_in::readings().violations, std::vector<std::string>{});
    }
  }
}

}  // namespace
}  // namespace longtune
