#include "train/step_sequences.h"

namespace longtune {

StepSequences::StepSequences(Device& device, const Layout& layout, int64_t place,
                             int64_t step_tokens)
    : device_(device),
      place_(place),
      step_table_(device, {"step's tokens", Part::activations, Home::host, DType::int32,
                           most_held_of_step(step_tokens, layout), TokenTable::columns,
                           layout.tile_tokens}),
      row_table_(device, {"row's tokens", Part::attention, Home::device, DType::int32,
                          layout.homes.attention == Home::device ? layout.held_tokens() : 0,
                          TokenTable::columns, layout.tile_tokens}) {}

void StepSequences::begin(std::vector<PackedSequence> rows, const TokenWriter& writer,
                          Summaries& summaries) {
  writer_ = writer;
  summaries_ = &summaries;
  rows_.clear();
  int64_t kind = 0;
  Span place;
  for (PackedSequence& row : rows) {
    if (!rows_.empty() && !std::ranges::equal(row.boundaries(), rows_.back().row.boundaries()))
      ++kind;
    place = row.zigzag()
                .held(place_, row.zigzag().rounds())
                .shifted(device_.holds_data() ? place.end : 0);
    rows_.push_back({std::move(row), kind, place});
  }
}

void StepSequences::each(Span rows, const Visit& visit) {
  const auto kind = [&](int64_t index) { return rows_[index].kind; };
  device_.repeat(rows, kind, [&](int64_t index) {
    Entry& entry = rows_[index];
    if (entry.tile_targets.empty() && device_.holds_data()) write_tokens(entry);
    visit(entry.row, place_tokens(entry.place), entry.tile_targets);
  });
}

void StepSequences::write_tokens(Entry& entry) {
  const Zigzag& zigzag = entry.row.zigzag();
  const Tensor whole = step_table_.at_home(entry.place);
  for (int64_t round = 0; round < zigzag.rounds().end; ++round) {
    const Tensor table = whole.slice(zigzag.held(place_, {round, round + 1}));
    const int64_t trained = writer_.write(table, entry.row, zigzag.tile(place_, round));
    const int64_t first_term = summaries_->term_count();
    for (int64_t listed = 0; listed < trained && !summaries_->terms().empty(); ++listed) {
      const int32_t token = table.row<int32_t>(listed)[TokenTable::trained_row];
      summaries_->add_term(table.row<int32_t>(token)[TokenTable::sample]);
    }
    entry.tile_targets.push_back({trained, {first_term, summaries_->term_count()}});
  }
}

// A tile's tokens that came from the host would queue behind the next layer's weights.
Tiled StepSequences::place_tokens(Span place) {
  if (row_table_.empty() || place.empty()) return {step_table_, place.begin};
  Backend& backend = device_.backend();
  backend.wait(backend.copy(row_table_.at_home({0, place.size()}), step_table_.at_home(place)));
  return {row_table_, 0};
}

}  // namespace longtune
