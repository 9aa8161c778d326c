#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace longtune {

// One row of a data set, tokenized.
struct DataRow {
  struct Tokens {
    std::vector<int32_t> ids;
    // Unshifted, with -100 for no loss. An encoder pools from the first token that has a label,
    // and mntp masks only those that have one.
    std::vector<int32_t> labels;
  };

  // One, but for two kinds of row: a prompt with its chosen and with its rejected answer; and a
  // query, its positive and any negatives.
  std::vector<Tokens> samples;
  std::string place;  // in messages
  // If set, each step takes a whole batch of one group. A group's rows come together.
  std::optional<int32_t> group = {};
  bool is_masked = false;  // already, so that mntp takes it as it is
};

}  // namespace longtune
