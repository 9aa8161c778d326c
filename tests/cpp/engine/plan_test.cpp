#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.h"
#include "engine/draws.h"
#include "engine/tiny.h"
#include "plan/planner.h"

namespace longtune {
namespace {

TEST(Rehearsal, CountsTheSameFoldedAsUnrolled) {
  Draws draws;
  const std::array models{tiny_model({}), tiny_model(tiny_lora()),
                          tiny_model({}, R"({"bidirectional": true})")};
  for (int trial = 0; trial < 150; ++trial) {
    std::vector<int64_t> lengths;
    for (int64_t runs = draws.up_to(3); runs > 0; --runs) {
      const int64_t length = draws.up_to(150);
      lengths.insert(lengths.end(), static_cast<size_t>(draws.up_to(3)), length);
    }
    Layout layout{draws.up_to(draws.below(2) == 0 ? 4 : 30), 150 + draws.up_to(100),
                  static_cast<Keep>(draws.below(3))};
    if (trial % 2 == 0) layout.mesh = {draws.up_to(2), draws.up_to(3), draws.up_to(2)};
    layout.query_tiles = draws.up_to(4);
    const Rank rank{0, layout.mesh.devices(), 0, 2};
    for (const auto& field : home_fields)
      layout.homes.*field.second = static_cast<Home>(draws.below(2));
    const Job job{models.at(trial % 3), {DType::bfloat16, DType::bfloat16}, Rule::adamw, 0, 2000};

    const Rehearsed folded = rehearse(job, layout, {}, lengths, rank);
    const Rehearsed unrolled = rehearse(job, layout, {}, lengths, rank, Loops::unrolled);
    ASSERT_EQ(folded.step, unrolled.step) << "trial " << trial;
    ASSERT_EQ(folded.footprint, unrolled.footprint) << "trial " << trial;
    ASSERT_EQ(footprint_of(job, layout, {}), unrolled.footprint) << "trial " << trial;
  }
}

TEST(Rehearsal, CountsAttentionOverMillionsOfTokens) {
  constexpr int64_t length = 6'000'000;
  const Architecture model = tiny_model({}, R"({"use_sliding_window": false})");
  const Tally step =
      rehearse({model, {}, Rule::sgd, 0, length}, {8192, length}, {}, std::array{length}).step;
  const double pairs = length * (length + 1.0) / 2;
  const auto width = static_cast<double>(model.config.layers() * model.config.query_width());
  EXPECT_DOUBLE_EQ(step.attention_operations, (2 + 5) * 2 * pairs * width);
}

class Planner : public testing::Test {
 protected:
  Plan plan(int64_t length, int64_t device_bytes, Home farthest = Home::device) const {
    Hardware hardware = this_cpu(1, cpu_traits(1));
    hardware.device_bytes = device_bytes;
    return make_plan({model_, {}, Rule::adamw, 0, length}, {length, 1, {length}}, hardware,
                     {.farthest = farthest});
  }

  Architecture model_ = tiny_model({});
};

TEST_F(Planner, KeepsLessAsMemoryShrinksAndThenOffloads) {
  constexpr int64_t length = 20000;
  std::vector<Keep> kept;
  int64_t budget = 1 << 30;
  for (Plan now = plan(length, budget); now.fits; now = plan(length, budget)) {
    EXPECT_LE(now.footprint.device.bytes(), budget);
    kept.push_back(now.layout.keep);
    budget = now.footprint.device.bytes() * 9 / 10;
  }
  EXPECT_EQ(kept.back(), Keep::input);
  EXPECT_NE(kept.front(), Keep::input);
  EXPECT_TRUE(std::is_sorted(kept.begin(), kept.end()));
  EXPECT_NE(plan(length, budget, Home::host).layout.homes, Homes{});
  EXPECT_EQ(plan(length, budget).advice.back(), "It fits with --offload host.");
}

TEST_F(Planner, FitsTheLongestLengthAndNotOneMore) {
  for (const int64_t budget : {2 << 20, 5 << 20, 37 << 20}) {
    const int64_t longest = plan(10, budget).longest_length;
    EXPECT_TRUE(plan(longest, budget).fits);
    EXPECT_FALSE(plan(longest + 1, budget).fits);
    EXPECT_EQ(plan(longest + 1, budget).longest_length, longest);
  }
}

}  // namespace
}  // namespace longtune
