#include "stand_in/rules.h"

#include <fmt/format.h>

#include <stdexcept>

#include "stand_in/gpu.h"

namespace longtune::stand_in {

void violate(const std::string& rule) {
  fmt::print(stderr, "A rule of the stand-in GPU is broken: {}\n", rule);
  gpu().readings.violations.push_back(rule);
}

void require(bool holds, const char* rule) {
  expect(holds, rule);
  if (!holds) throw std::invalid_argument{rule};
}

}  // namespace longtune::stand_in
