#include <gtest/gtest.h>

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/trial/tolerance.h"
#include "engine/tiny.h"

namespace longtune {
namespace {

// Angles in bfloat16, or even in float32, would be off by whole radians or by hundredths.
TEST(Rotary, IsExactAtPositionOneMillion) {
  constexpr int64_t pairs = 64;
  const int32_t position = 1'000'000;
  const Rotary rotary =
      tiny_model({}, R"({"head_dim": 128, "rope_theta": 500000})").config.rotaries[0];
  const auto cpu = make_cpu_backend(1);
  const Device device{*cpu, {8 << 20, 8 << 20}};
  std::array<float, 2 * pairs> table{};
  cpu->kernels().rotary_table(
      Tensor::on_host(table.data(), DType::float32, 1, 2 * pairs),
      Tensor::on_host(&position, DType::int32, 1, 1), {},
      {Tensor::on_host(rotary.frequencies.data(), DType::float64, 1, pairs)});
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double angle = position / std::pow(500000.0, static_cast<double>(pair) / pairs);
    EXPECT_NEAR(table.at(pair), std::cos(angle), tolerance(1, DType::float32, formula));
    EXPECT_NEAR(table.at(pairs + pair), std::sin(angle), tolerance(1, DType::float32, formula));
  }
}

}  // namespace
}  // namespace longtune
