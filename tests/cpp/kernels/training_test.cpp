#include <cmath>

#include "kernels/kernel_test.h"

namespace longtune {
namespace {

enum class Gradient { none, separate, in_place };

// Logits lie within 4 of `centre`.
struct Loss {
  Extent shape;
  Gradient gradient = Gradient::separate;
  double centre = 0;

  void operator()(Trial& trial) const {
    const double largest = std::abs(centre) + 4;
    const Sum probability{shape.columns, largest / static_cast<double>(shape.columns)};
    const Values values = trial.random(centre - 4, centre + 4);
    const Tensor losses = trial.output(wide, {shape.rows, 1}, {shape.columns, largest});
    const Tensor logits = gradient == Gradient::in_place
                              ? trial.updated(wide, shape, probability, values)
                              : trial.input(wide, shape, values);
    Tensor d_logits;
    if (gradient == Gradient::separate) d_logits = trial.output(wide, shape, probability);
    if (gradient == Gradient::in_place) d_logits = logits;
    const Tensor targets = trial.indices(
        shape.rows, [&](int64_t i) { return (shape.columns - 1 + 31 * i) % shape.columns; });
    const Tensor weights = trial.input(DType::float32, {shape.rows, 1});
    trial.kernels().cross_entropy(losses, d_logits, logits, targets, weights);
  }
};

TEST_P(Kernel, CrossEntropy) {
  for (const Gradient gradient : {Gradient::none, Gradient::separate, Gradient::in_place}) {
    for (const Extent shape : awkward_shapes) check(Loss{shape, gradient});
  }
  check(Loss{{2, 49'153}});
}

TEST_P(Kernel, CrossEntropyOfLargeLogits) {
  for (const double centre : {-200, 200}) check(Loss{{5, 65}, Gradient::separate, centre});
}

TEST_P(Kernel, CrossEntropyOfAnUnlikelyTarget) {
  check([](Trial& trial) {
    const Tensor losses = trial.output(wide, {1, 1}, formula);
    const Tensor logits = trial.updated(
        wide, {1, 65}, formula,
        [](int64_t /*row*/, int64_t column) { return -20 * static_cast<double>(column); });
    const Tensor targets = trial.indices(1, [](int64_t /*row*/) { return 60; });
    trial.kernels().cross_entropy(losses, logits, logits, targets,
                                  trial.input(DType::float32, {1, 1}));
  });
}

// The mean square keeps away from zero, where dividing by its root magnifies any rounding.
void optimize(Trial& trial, Extent shape, const OptimizerStep& update) {
  const Extent flat{1, shape.rows * shape.columns};
  const auto state = [&](const Values& values) {
    return trial.updated(wide, flat, formula, values).reshaped(shape.rows, shape.columns);
  };
  const Tensor weights = state(trial.random());
  Moments moments;
  if (update.kind == OptimizerKind::adamw) moments.mean = state(trial.random());
  if (update.kind != OptimizerKind::sgd) moments.square = state(trial.random(0.1, 1));
  const Tensor gradients = trial.input(wide, flat).reshaped(shape.rows, shape.columns);
  trial.kernels().optimize(weights, moments, gradients, update);
}

TEST_P(Kernel, Optimize) {
  for (const Extent shape : awkward_shapes) {
    for (const OptimizerKind rule :
         {OptimizerKind::adamw, OptimizerKind::rmsprop, OptimizerKind::sgd}) {
      for (const int64_t step : {1, 1000}) {
        const OptimizerStep update{.kind = rule,
                                   .step = step,
                                   .gradient_scale = 0.6,
                                   .rate = 0.3,
                                   .decay = 0.1,
                                   .beta1 = 0.8,
                                   .beta2 = 0.95,
                                   .epsilon = 0.01};
        check([&](Trial& trial) { optimize(trial, shape, update); });
      }
    }
  }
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
