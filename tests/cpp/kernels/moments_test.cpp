#include <cmath>

#include "core/dynamic_map.h"
#include "kernels/kernel_test.h"

namespace longtune {
namespace {

// A first step, in which beta1 = 0 makes each mean its gradient. Returns the weights, the means'
// codes, and the other tensors.
void step_from_zero(Trial& trial, int64_t count, const Values& gradients) {
  const Extent row{1, count};
  const Tensor weights = trial.updated(wide, row, formula, constant(1));
  const CodedMoments moments{
      .mean = trial.updated(DType::byte, row, exact, constant(3)),
      .square = trial.updated(DType::byte, row, exact, constant(3)),
      .scales = trial.updated(wide, {1, 2}, formula, constant(0)),
      .maps = trial.input(wide, {2, 256},
                          [](int64_t map, int64_t code) {
                            return (map == 0 ? signed_dynamic_map() : unsigned_dynamic_map())[code];
                          }),
      .edges = BlockEdges{.count = count}.with_blocks()};
  trial.kernels().optimize_coded(weights, moments, trial.input(wide, row, gradients), {},
                                 {.kind = OptimizerKind::adamw_8bit, .rate = 0.5, .beta1 = 0});
}

TEST_P(Kernel, EachEntryOfTheSignedMapGetsItsOwnCode) {
  const Results results = run_on_subject([](Trial& trial) {
    step_from_zero(trial, 256,
                   [](int64_t /*row*/, int64_t code) { return 4 * signed_dynamic_map()[code]; });
  });
  for (int code = 0; code < 256; ++code) EXPECT_EQ(results[1].values[code], code);
}

// Such values must not become indices outside the maps.
TEST_P(Kernel, CodedMomentsTakeGradientsThatAreNotFinite) {
  for (const double fault : {double{NAN}, HUGE_VAL, -HUGE_VAL}) {
    const Results results = run_on_subject([&](Trial& trial) {
      step_from_zero(trial, 65, [&](int64_t /*row*/, int64_t at) { return at == 3 ? fault : 0.5; });
    });
    for (int at = 0; at < 65; ++at) EXPECT_EQ(std::isnan(results[0].values[at]), at == 3);
    for (const Trial::Result& result : results) EXPECT_TRUE(result.guards_intact);
  }
}

}  // namespace
}  // namespace longtune
