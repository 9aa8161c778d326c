#include "backend/torch/torch_backend.h"
#include "backend/trial/cases.h"
#include "cuda/on_stand_in.h"

namespace longtune {
namespace {

using FusedKernels = OnStandIn;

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

}  // namespace
}  // namespace longtune
