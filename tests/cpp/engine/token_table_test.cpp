#include "batch/token_table.h"

#include <gtest/gtest.h>

namespace longtune {
namespace {

std::vector<int32_t> first_values(Tensor column, int64_t count) {
  std::vector<int32_t> values(count);
  for (int64_t row = 0; row < count; ++row) values[row] = *column.row<int32_t>(row);
  return values;
}

TEST(TokenTable, RestartsPositionsAndShiftsTargetsWithinSamples) {
  using Values = std::vector<int32_t>;
  const Values ids{10, 11, 12, 20, 21, 22, 23, 24};
  const Values labels{10, 11, 12, 20, no_label, 22, 23, 24};
  const std::array samples{Sample{3, ids.data(), labels.data()},
                           Sample{5, &ids.at(3), &labels.at(3)}};
  Values memory(ids.size() * TokenTable::usual_columns);
  const Tensor matrix = Tensor::on_host(memory.data(), DType::int32, 8, TokenTable::usual_columns);

  const TokenWriter writer{samples, 1, {0, 30}, -1};
  const PackedSequence row{samples, {0, 1}, {4, 8}};
  EXPECT_EQ(writer.write(matrix.slice({0, 4}), row, {0, 4}), 2);
  EXPECT_EQ(writer.write(matrix.slice({4, 8}), row, {4, 8}), 3);
  const TokenTable table{matrix};
  EXPECT_EQ(first_values(table.positions(), 8), (Values{0, 1, 2, 0, 1, 2, 3, 4}));
  EXPECT_EQ(first_values(table.samples(), 8), (Values{0, 0, 0, 1, 1, 1, 1, 1}));
  EXPECT_EQ(first_values(table.targets(), 2), (Values{11, 12}));
  EXPECT_EQ(first_values(table.slice({4, 8}).targets(), 3), (Values{22, 23, 24}));
}

}  // namespace
}  // namespace longtune
