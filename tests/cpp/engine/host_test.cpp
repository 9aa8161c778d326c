#include "doctor/host.h"

#include <gtest/gtest.h>

namespace longtune {
namespace {

std::string causes_for(const HostRoom& room, const HostWish& wish) {
  std::string causes;
  for (const Problem& problem : host_problems(room, wish))
    causes += problem.blocks ? problem.cause : "";
  return causes;
}

TEST(Host, NamesWhatItLacksAndOnlyWhereThatMatters) {
  constexpr int64_t plenty = int64_t{64} << 30;
  constexpr int64_t dockers = 64 << 20;
  const HostWish ten{.ranks = 10, .on_gpus = true, .lacks_peer_to_peer = true};
  EXPECT_EQ(causes_for({plenty, {}, plenty, dockers, false}, ten), "");
  EXPECT_EQ(causes_for({plenty / 16, plenty / 8, plenty}, ten), "host_ram");
  EXPECT_EQ(causes_for({plenty, {}, dockers}, ten), "shared_memory");
  EXPECT_EQ(causes_for({plenty, {}, dockers}, {.ranks = 2, .on_gpus = true}), "");
  EXPECT_EQ(causes_for({plenty, {}, plenty, dockers, true}, ten), "locked_memory");
  EXPECT_EQ(causes_for({plenty, {}, plenty, {}, true}, ten), "");
  EXPECT_EQ(causes_for({plenty, {}, 0, 0, true}, {.ranks = 10}), "");
}

}  // namespace
}  // namespace longtune
