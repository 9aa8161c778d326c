#include "backend/trial/self_test.h"

#include <fmt/format.h>

#include <cmath>
#include <map>

#include "backend/cuda/fused_list.h"
#include "backend/torch/torch_backend.h"
#include "backend/trial/cases.h"
#include "cuda/on_stand_in.h"
#include "longtune/error.h"

namespace longtune {
namespace {

// The largest share of its tolerance that any error takes. The last rounding is left out of both,
// since it is the same on every card and may take all that is allowed for it.
double worst_share(const Results& results, const Results& reference) {
  double worst = 0;
  for (size_t tensor = 0; tensor < reference.size(); ++tensor) {
    const Trial::Result& expected = reference[tensor];
    if (expected.sum.terms == exact.terms) continue;
    for (size_t index = 0; index < expected.values.size(); ++index) {
      const double value = expected.values[index];
      const double rounding = unit_roundoff(expected.dtype) * std::abs(value);
      const double error = std::abs(results[tensor].values[index] - value);
      worst = std::max(
          worst, (error - rounding) / (tolerance(value, expected.dtype, expected.sum) - rounding));
    }
  }
  return worst;
}

class SelfTest : public OnStandIn {
 protected:
  std::vector<Finding> findings_with_broken(const std::string& kernel) {
    stand_in::settings().broken = {kernel};
    return self_test(*gpu_, *reference_);
  }

  // A real card sums in another order, and a false alarm would stop its user's run.
  void expect_half_to_spare(const std::vector<NamedCase>& cases, bool fused) {
    const auto gpu = stand_in::make_backend(fused);
    const Memory workspace = lend_workspace(*gpu);
    std::map<std::string, double> shares;
    for (const NamedCase& test : cases) {
      const Results results = run_case(*gpu, Trial::Form::contiguous, test.run);
      const Results expected = run_case(*reference_, Trial::Form::reference, test.run);
      EXPECT_EQ(first_fault(results, expected), "") << test.kernel;
      shares[test.kernel] = std::max(shares[test.kernel], worst_share(results, expected));
    }
    for (const auto& [kernel, share] : shares) {
      RecordProperty(kernel + (fused ? "_fused" : "_plain"), fmt::format("{:.3f}", share));
      EXPECT_LE(share, 0.5) << kernel;
    }
  }

  std::unique_ptr<Backend> reference_ = make_torch_backend(1);
  std::unique_ptr<Backend> gpu_ = stand_in::make_backend();
};

TEST_F(SelfTest, PassesWithHalfOfEveryToleranceToSpare) {
  for (const bool fused : {true, false})
    expect_half_to_spare(kernel_cases(Coverage::self_test), fused);
}

using SlowSelfTest = SelfTest;

TEST_F(SlowSelfTest, PassesAtAnH100sSizeWithHalfOfEveryToleranceToSpare) {
  expect_half_to_spare(real_size_cases(1059), /*fused=*/true);
}

// Attention's case goes by the name of the kernel that merges it.
TEST_F(SelfTest, HasACaseOfARealSizeForEveryKernel) {
  const auto kernels_of = [](const std::vector<NamedCase>& cases) {
    std::set<std::string> names;
    for (const NamedCase& test : cases) names.insert({test.kernel, test.otherwise});
    return names;
  };
  EXPECT_EQ(kernels_of(real_size_cases(1)), kernels_of(kernel_cases(Coverage::self_test)));
}

// The weight of the real matmul alone has 8 MiB.
TEST_F(SelfTest, LeavesOutTheRealSizesWhereTheHostHasNoRoom) {
  EXPECT_TRUE(self_test(*gpu_, *reference_, 100 << 20).empty());
  EXPECT_LT(stand_in::readings().peak_bytes, 8 << 20);
}

TEST_F(SelfTest, LaunchesEveryFusedKernel) {
  EXPECT_TRUE(self_test(*gpu_, *reference_).empty());
#define LONGTUNE_NAME(Kernel) entry_name(cuda::fused::Kernel{}),
  const std::set<std::string> all{LONGTUNE_EACH_FUSED_KERNEL(LONGTUNE_NAME)};
#undef LONGTUNE_NAME
  EXPECT_EQ(stand_in::readings().launched, all);
  EXPECT_GT(stand_in::readings().peak_bytes, 8 << 20);
}

TEST_F(SelfTest, ReplacesABrokenFusedKernel) {
  const std::vector<Finding> findings = findings_with_broken("gated_activation_backward");
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].kernel, "gated_activation_backward");
  EXPECT_TRUE(findings[0].was_fused && findings[0].cured);
  EXPECT_TRUE(gpu_->traits().plain_row_kernels);
}

TEST_F(SlowSelfTest, ReplacesBrokenAttentionByMatmuls) {
  const std::vector<Finding> findings = findings_with_broken("matmul_attention_softmax_backward");
  ASSERT_EQ(findings.size(), 1);
  EXPECT_EQ(findings[0].kernel, "matmul_attention");
  EXPECT_TRUE(findings[0].was_fused && findings[0].cured);
}

TEST_F(SlowSelfTest, ReplacesEachBrokenKernelOfAMixture) {
  for (const auto& [broken, blamed] : std::map<std::string, std::string>{
           {"sigmoid_gate_backward", "sigmoid_gate_backward"},
           {"sink_gradients", "add_sink_gradients"},
           {"choose_experts", "choose_experts"},
           {"weigh_experts_backward", "weigh_experts_backward"},
           {"add_expert_loads", "add_expert_loads"},
           {"sort_choices", "sort_choices"},
           {"grouped_gemm_large_quantized_transposed", "grouped_gemm"},
           {"add_grouped_products_small", "grouped_gemm"},
           {"sum_chosen_rows", "sum_chosen_rows"},
           {"row_dots", "row_dots"}}) {
    gpu_ = stand_in::make_backend();
    const std::vector<Finding> findings = findings_with_broken(broken);
    ASSERT_EQ(findings.size(), 1) << broken;
    EXPECT_EQ(findings[0].kernel, blamed);
    EXPECT_TRUE(findings[0].was_fused && findings[0].cured) << broken;
  }
}

TEST_F(SelfTest, StopsAtABrokenGemmOrAttention) {
  for (const std::string kernel : {"gemm", "attention"}) {
    const std::vector<Finding> findings = findings_with_broken(kernel);
    ASSERT_EQ(findings.size(), 1);
    EXPECT_EQ(findings[0].kernel, kernel);
    EXPECT_FALSE(findings[0].was_fused || findings[0].cured);
  }
}

using Start = OnStandIn;

TEST_F(Start, RefusesACardBeforeSm80) {
  stand_in::settings().capability = 75;
  try {
    stand_in::make_backend();
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string{error.what()}.find("is an sm75 card"), std::string::npos) << error.what();
  }
}

TEST_F(Start, ReportsMemoryThatIsNotThere) {
  const auto gpu = stand_in::make_backend(false);
  EXPECT_THROW(gpu->allocate(Space::device, gpu->card()->free_bytes + 1), Error);
}

}  // namespace
}  // namespace longtune
