#include <string_view>

#include "kernels/kernel_test.h"

namespace longtune {
namespace {

// The table's usual cases are too small to be shared among threads. These have 5 key heads.
TEST(DeltaKernels, GiveTheSameBitsOnAnyNumberOfThreads) {
  int compared = 0;
  for (const NamedCase& test : real_size_cases(260)) {
    const std::string_view name = test.kernel;
    if (name.find("delta") == std::string_view::npos &&
        name.find("convol") == std::string_view::npos && name != "add_head_products") {
      continue;
    }
    const auto results_on = [&](int threads) {
      const auto backend = cpu_subjects(threads).front().make();
      const Memory workspace = lend_workspace(*backend);
      return run_case(*backend, Trial::Form::contiguous, test.run);
    };
    EXPECT_TRUE(same_bits(results_on(1), results_on(4))) << name;
    ++compared;
  }
  EXPECT_GT(compared, 0);
}

}  // namespace
}  // namespace longtune
