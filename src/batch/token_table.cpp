#include "batch/token_table.h"

#include <bit>

namespace longtune {

std::vector<int64_t> write_token_table(Tensor table, const Row& row, float loss_weight) {
  std::vector<int64_t> trained(static_cast<size_t>(row.tiles()));
  int64_t token = 0;
  auto sample_in_step = static_cast<int32_t>(row.first_sample());
  for (const Sample& sample : row.samples()) {
    for (int32_t position = 0; position < sample.length; ++position, ++token) {
      auto* entry = table.row<int32_t>(token);
      entry[TokenTable::id] = sample.ids[position];
      entry[TokenTable::position] = position;
      entry[TokenTable::sample] = sample_in_step;
      if (sample.target(position) == no_label) continue;

      const int64_t tile = row.tile_of(token);
      const int64_t tile_start = row.tile(tile).begin;
      auto* listed = table.row<int32_t>(tile_start + trained[static_cast<size_t>(tile)]++);
      listed[TokenTable::trained_row] = static_cast<int32_t>(token - tile_start);
      listed[TokenTable::target] = sample.target(position);
      listed[TokenTable::loss_weight] = std::bit_cast<int32_t>(loss_weight);
    }
    ++sample_in_step;
  }
  return trained;
}

}  // namespace longtune
