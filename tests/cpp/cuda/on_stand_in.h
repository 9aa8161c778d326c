#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "stand_in/stand_in.h"

namespace longtune {

// A test on a fresh stand-in, which must break none of its rules but those that it expects to.
class OnStandIn : public testing::Test {
 protected:
  OnStandIn() { stand_in::reset(); }
  ~OnStandIn() override { EXPECT_EQ(new_violations(), std::vector<std::string>{}); }

  // `action` must break one rule, which has these words in it. It may throw.
  template <typename Action>
  void expect_violation(const std::string& words, Action action) {
    ASSERT_EQ(new_violations(), std::vector<std::string>{});
    testing::internal::CaptureStderr();
    try {
      action();
    } catch (const std::exception&) {  // The stand-in has noted why.
    }
    testing::internal::GetCapturedStderr();
    const std::vector<std::string> rules = new_violations();
    ASSERT_EQ(rules.size(), 1) << words;
    EXPECT_NE(rules.front().find(words), std::string::npos) << rules.front();
  }

 private:
  std::vector<std::string> new_violations() {
    const std::vector<std::string>& all = stand_in::readings().violations;
    return {all.begin() + std::exchange(seen_, std::ssize(all)), all.end()};
  }

  int64_t seen_ = 0;
};

}  // namespace longtune
