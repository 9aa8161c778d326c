#include "train/step_sequences.h"

namespace longtune {

StepSequences::StepSequences(Device& device, const Layout& layout, int64_t context_rank,
                             int64_t step_tokens, int64_t columns)
    : device_(device),
      context_rank_(context_rank),
      step_table_(device, {.name = "step's tokens",
                           .part = Part::activations,
                           .home = Home::host,
                           .dtype = DType::int32,
                           .rows = most_held_of_step(step_tokens, layout),
                           .columns = columns,
                           .piece_rows = layout.tile_tokens}),
      sequence_table_(device,
                      {.name = "sequence's tokens",
                       .part = Part::attention,
                       .home = Home::device,
                       .dtype = DType::int32,
                       .rows = layout.homes.attention == Home::device ? layout.held_tokens() : 0,
                       .columns = columns,
                       .piece_rows = layout.tile_tokens}) {}

void StepSequences::begin(std::vector<PackedSequence> sequences, const TokenWriter& writer,
                          Summaries& summaries) {
  writer_ = writer;
  summaries_ = &summaries;
  entries_.clear();
  int64_t kind = 0;
  Span place;
  for (PackedSequence& sequence : sequences) {
    // The first is a kind of its own: it goes forward beside the last step's update.
    if (entries_.size() < 2 ||
        !std::ranges::equal(sequence.boundaries(), entries_.back().sequence.boundaries()))
      ++kind;
    place = sequence.zigzag()
                .held(context_rank_, sequence.zigzag().rounds())
                .shifted(device_.holds_data() ? place.end : 0);
    entries_.push_back({.sequence = std::move(sequence), .kind = kind, .place = place});
  }
}

void StepSequences::each(Span indices, const Visit& visit) {
  const auto kind = [&](int64_t index) { return entries_[index].kind; };
  device_.repeat(indices, kind, [&](int64_t index) {
    Entry& entry = entries_[index];
    if (entry.tile_targets.empty() && device_.holds_data()) write_tokens(entry);
    visit(entry.sequence, place_tokens(entry.place), entry.tile_targets);
  });
}

void StepSequences::write_tokens(Entry& entry) {
  const Zigzag& zigzag = entry.sequence.zigzag();
  const Tensor whole = step_table_.at_home(entry.place);
  for (int64_t round = 0; round < zigzag.rounds().end; ++round) {
    const Tensor table = whole.slice(zigzag.held(context_rank_, {round, round + 1}));
    const int64_t trained = writer_.write(table, entry.sequence, zigzag.tile(context_rank_, round));
    const int64_t first_term = summaries_->term_count();
    for (int64_t listed = 0; listed < trained && !summaries_->terms().empty(); ++listed) {
      const int32_t token = table.row<int32_t>(listed)[TokenTable::trained_row];
      const int32_t* row = table.row<int32_t>(token);
      summaries_->add_term(row[TokenTable::sample], row[TokenTable::position]);
    }
    entry.tile_targets.push_back(
        {.trained_tokens = trained, .terms = {first_term, summaries_->term_count()}});
  }
}

// The whole table is uploaded at once: tile by tile, it would queue behind the next layer's
// weights.
Tiled StepSequences::place_tokens(Span place) {
  if (sequence_table_.empty() || place.empty()) return {step_table_, place.begin};
  Backend& backend = device_.backend();
  backend.wait(
      backend.copy(sequence_table_.at_home({0, place.size()}), step_table_.at_home(place)));
  return {sequence_table_, 0};
}

}  // namespace longtune
