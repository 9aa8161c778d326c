#include "train/step_rows.h"

namespace longtune {

StepRows::StepRows(Device& device, const Layout& layout, int64_t place, int64_t step_tokens)
    : device_(device),
      place_(place),
      step_table_(device, {"step's tokens", Part::activations, Home::host, DType::int32,
                           most_held_of_step(step_tokens, layout), TokenTable::columns,
                           layout.tile_tokens}),
      row_table_(device, {"row's tokens", Part::attention, Home::device, DType::int32,
                          layout.homes.attention == Home::device ? layout.held_tokens() : 0,
                          TokenTable::columns, layout.tile_tokens}) {}

void StepRows::begin(std::vector<Row> rows, const TokenWriter& writer, Summaries& summaries) {
  writer_ = writer;
  summaries_ = &summaries;
  rows_.clear();
  int64_t kind = 0;
  Span place;
  for (Row& row : rows) {
    if (!rows_.empty() && !std::ranges::equal(row.boundaries(), rows_.back().row.boundaries()))
      ++kind;
    place =
        row.deal().held(place_, row.deal().rounds()).shifted(device_.holds_data() ? place.end : 0);
    rows_.push_back({std::move(row), kind, place});
  }
}

void StepRows::each(Span rows, const Visit& visit) {
  const auto kind = [&](int64_t index) { return rows_[index].kind; };
  device_.repeat(rows, kind, [&](int64_t index) {
    Entry& entry = rows_[index];
    if (entry.listings.empty() && device_.holds_data()) write_tokens(entry);
    visit(entry.row, place_tokens(entry.place), entry.listings);
  });
}

void StepRows::write_tokens(Entry& entry) {
  const Deal& deal = entry.row.deal();
  const Tensor whole = step_table_.at_home(entry.place);
  for (int64_t round = 0; round < deal.rounds().end; ++round) {
    const Tensor table = whole.slice(deal.held(place_, {round, round + 1}));
    const int64_t trained = writer_.write(table, entry.row, deal.tile(place_, round));
    const int64_t first_term = summaries_->term_count();
    for (int64_t listed = 0; listed < trained && !summaries_->terms().empty(); ++listed) {
      const int32_t token = table.row<int32_t>(listed)[TokenTable::trained_row];
      summaries_->add_term(table.row<int32_t>(token)[TokenTable::sample]);
    }
    entry.listings.push_back({trained, {first_term, summaries_->term_count()}});
  }
}

// A tile's tokens that came from the host would queue behind the next layer's weights.
Tiled StepRows::place_tokens(Span place) {
  if (row_table_.empty() || place.empty()) return {step_table_, place.begin};
  Backend& backend = device_.backend();
  backend.wait(backend.copy(row_table_.at_home({0, place.size()}), step_table_.at_home(place)));
  return {row_table_, 0};
}

}  // namespace longtune
