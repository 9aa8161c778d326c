#include "batch/row.h"

#include "core/error.h"

namespace longtune {

Row::Row(std::span<const Sample> samples, int64_t first_sample, int64_t first_token,
         int64_t tile_tokens)
    : samples_(samples), first_sample_(first_sample), first_token_(first_token) {
  for (const Sample& sample : samples) boundaries_.push_back(tokens() + sample.length);
  tile_tokens_ = divide_up(tokens(), divide_up(tokens(), tile_tokens));
}

std::vector<Row> cut_into_rows(std::span<const Sample> samples, const Layout& layout) {
  std::vector<Row> rows;
  int64_t first_token = 0;
  for (size_t begin = 0, end = 0; begin < samples.size(); begin = end) {
    int64_t tokens = 0;
    while (end < samples.size() && tokens + samples[end].length <= layout.row_tokens) {
      tokens += samples[end++].length;
    }
    ensure(tokens > 0, "every sample has tokens and fits a row");
    rows.emplace_back(samples.subspan(begin, end - begin), begin, first_token, layout.tile_tokens);
    first_token += tokens;
  }
  return rows;
}

}  // namespace longtune
