#include "backend/torch/torch_backend.h"
#include "backend/trial/cases.h"
#include "cuda/on_stand_in.h"
#include "stand_in/cubin.h"

namespace longtune {
namespace {

using FusedKernels = OnStandIn;

void expect_right_on_the_gpu(const Case& run) {
  const auto gpu = stand_in::make_backend();
  const Results expected = run_case(*make_torch_backend(1), Trial::Form::reference, run);
  for (const Trial::Form form : {Trial::Form::contiguous, Trial::Form::strided}) {
    EXPECT_EQ(first_fault(run_case(*gpu, form, run), expected), "");
  }
}

// cuBLAS and flash attention round more than the table's tight tolerances allow, and have tests of
// their own.
TEST_F(FusedKernels, PassEveryCaseOfTheTable) {
  const auto reference = make_torch_backend(1);
  const auto gpu = stand_in::make_backend();
  const Memory workspace = lend_workspace(*gpu);
  for (const NamedCase& test : kernel_cases(Coverage::tests)) {
    const std::string_view operation = test.otherwise;
    if (operation == "gemm" || operation == "attention") continue;
    const Results expected = run_case(*reference, Trial::Form::reference, test.run);
    for (const Trial::Form form : {Trial::Form::contiguous, Trial::Form::strided}) {
      ASSERT_EQ(first_fault(run_case(*gpu, form, test.run), expected), "") << test.kernel;
    }
  }
}

// Groups that end at a tile's edge, and one row to either side of it.
TEST_F(FusedKernels, FindEveryRowOfEveryGroup) {
  using enum DType;
  expect_right_on_the_gpu(GroupedCase{{128, 0, 127, 1, 129, 256}, 72, 8, bfloat16});
  expect_right_on_the_gpu(
      GroupedCase{{16, 15, 0, 17, 1, 32}, 8, 24, bfloat16, bfloat16, Write::assign, 16});
  // With more groups than rows, each row has a block.
  std::vector<int64_t> sizes(40);
  sizes[3] = 17;
  sizes[39] = 2;
  expect_right_on_the_gpu(GroupedCase{sizes, 8, 24, bfloat16, bfloat16, Write::assign, 2});
}

using SlowFusedKernels = OnStandIn;

TEST_F(SlowFusedKernels, DecodeEveryCodeInLargeTiles) {
  using enum Code;
  using enum DType;
  for (const Quantization format : {Quantization{nf4, 64}, {fp8, 128, 128}, {mxfp4, 32}}) {
    for (const int64_t inputs : {139, 160}) {
      expect_right_on_the_gpu(
          GroupedCase{{130, 0, 9}, 136, inputs, bfloat16, bfloat16, Write::add, 1, format});
    }
  }
}

TEST_F(SlowFusedKernels, SortAFullTilesChoicesAmong512Experts) {
  constexpr int64_t tokens = 8192;
  constexpr int64_t chosen = 10;
  constexpr int64_t experts = 512;
  expect_right_on_the_gpu([](Trial& t) {
    const auto indices = [&](int64_t rows, int64_t columns, const Values& values = constant(-1)) {
      return t.updated(DType::int32, {1, rows * columns}, exact, values).reshaped(rows, columns);
    };
    const auto list = [&] { return indices(tokens * chosen, 1); };
    const Values expert = [any = t.random(0, experts)](int64_t row, int64_t at) {
      return at % chosen == 0 ? 300 : std::floor(any(row, at));
    };
    const SortedChoices sorted{indices(experts + 1, 1), list(), list(), list(),
                               indices(tokens, chosen)};
    t.kernels().sort_choices(sorted, indices(tokens, chosen, expert));
  });
}

// The one exception is in CUDA's own sine and cosine of a float64. For sm100, the compiler
// also gives TrainedNormBackward, WeighExperts and DeltaRuleScan some stack.
TEST_F(SlowFusedKernels, KeepAllTheirValuesInRegistersUpToHopper) {
  for (const int capability : {80, 86, 89, 90}) {
    stand_in::settings().capability = capability;
    for (const auto& kernel : stand_in::read_cubin(stand_in::cubin().data()).kernels) {
      EXPECT_EQ(kernel.stack_bytes > 0, kernel.name == "longtune_RotaryTable")
          << kernel.name << " on sm" << capability;
    }
  }
}

}  // namespace
}  // namespace longtune
