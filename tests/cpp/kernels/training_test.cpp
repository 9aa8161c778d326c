#include "kernels/kernel_test.h"

namespace longtune {
namespace {

TEST_P(Kernel, CrossEntropyOfAnUnlikelyTarget) {
  check([](Trial& trial) {
    const Tensor losses = trial.output(wide, {1, 1}, formula);
    const Tensor logits = trial.updated(
        wide, {1, 65}, formula,
        [](int64_t /*row*/, int64_t column) { return -20 * static_cast<double>(column); });
    const Tensor targets = trial.indices(1, [](int64_t /*row*/) { return 60; });
    trial.kernels().cross_entropy(losses, logits, logits, targets,
                                  trial.input(DType::float32, {1, 1}), 0);
  });
}

TEST_P(Kernel, OptimizeFromZeroMoments) {
  check([](Trial& trial) {
    const Extent shape{1, 65};
    const Sum relative{.magnitude = 0};
    const Tensor weights = trial.updated(wide, shape, formula);
    const Moments moments{trial.updated(wide, shape, relative, constant(0)),
                          trial.updated(wide, shape, relative, constant(0))};
    const Tensor gradients = trial.input(wide, shape, [](int64_t /*row*/, int64_t column) {
      return 1e-8 * static_cast<double>(column - 32);
    });
    trial.kernels().optimize(weights, moments, gradients, {.rate = 0.5});
  });
}

}  // namespace
}  // namespace longtune
