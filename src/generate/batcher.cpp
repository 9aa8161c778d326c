#include "generate/batcher.h"

#include <algorithm>

#include "core/error.h"
#include "core/random.h"

namespace longtune {

Batcher::Batcher(Generator& generator, AnswerRules rules)
    : generator_(generator),
      rules_(std::move(rules)),
      copies_(static_cast<size_t>(generator.layout().mesh.data)) {}

// A feed stops where the cache is to be copied.
int64_t Batcher::Sequence::feedable() const {
  if (role == Role::follows) return 0;
  const int64_t pause = role == Role::leads ? shared_tokens : bookmark;
  return (pause > cached ? pause : std::ssize(ids)) - cached;
}

// The first gap that is large enough.
std::optional<Span> Batcher::Copy::room_for(int64_t count, Span Sequence::*part,
                                            int64_t all_rows) const {
  std::vector<Span> taken{{all_rows, all_rows}};
  for (const Sequence& sequence : sequences) taken.push_back(sequence.*part);
  std::ranges::sort(taken, {}, &Span::begin);
  int64_t free_from = 0;
  for (const Span rows : taken) {
    if (rows.begin - free_from >= count) return Span{free_from, free_from + count};
    free_from = rows.end;
  }
  return {};
}

void Batcher::Copy::release(int64_t number) {
  const auto ended = std::ranges::find(sequences, number, &Sequence::number);
  if (ended->is_first_in_cache()) left_behind = *ended;
  sequences.erase(ended);
}

bool Batcher::admit(Span numbers, std::span<const int32_t> prompt, int64_t length_limit) {
  ensure(!prompt.empty() && std::ssize(prompt) < length_limit &&
             length_limit <= generator_.layout().sequence_tokens,
         "a prompt leaves room for an answer in the cache");
  Copy* emptiest = nullptr;
  for (Copy& copy : copies_) {
    const bool is_emptier =
        emptiest == nullptr || copy.sequences.size() < emptiest->sequences.size();
    if (is_emptier && copy.queued.empty() && with_room_in(copy, length_limit)) emptiest = &copy;
  }
  if (emptiest == nullptr) return false;
  Sequence sequence = *with_room_in(*emptiest, length_limit);
  sequence.number = sequence.group = numbers.begin;
  sequence.ids.assign(prompt.begin(), prompt.end());
  if (numbers.size() > 1) {
    start_group(*emptiest, std::move(sequence), numbers);
    return true;
  }
  take_over_history(sequence, *emptiest);
  place_bookmark(sequence);
  emptiest->sequences.push_back(std::move(sequence));
  return true;
}

// A sequence that has only its rows yet.
std::optional<Batcher::Sequence> Batcher::with_room_in(const Copy& copy,
                                                       int64_t length_limit) const {
  if (std::ssize(copy.sequences) == generator_.most_sequences()) return {};
  const Cache& cache = generator_.cache();
  const auto rows =
      copy.room_for(length_limit, &Sequence::rows, generator_.layout().sequence_tokens);
  const auto rolling_rows = copy.room_for(cache.rolling_rows_for(length_limit),
                                          &Sequence::rolling_rows, cache.rolling_rows());
  const auto slots = copy.room_for(cache.slots() > 0 ? 1 : 0, &Sequence::slots, cache.slots());
  if (!rows || !rolling_rows || !slots) return {};
  return Sequence{.rows = *rows, .rolling_rows = *rolling_rows, .slots = *slots};
}

// Any new sequence may overwrite what was left behind, so only the first can use it.
void Batcher::take_over_history(Sequence& sequence, Copy& copy) const {
  const std::optional<Sequence> earlier = std::exchange(copy.left_behind, {});
  if (!earlier || !sequence.is_first_in_cache()) return;
  sequence.cached = tokens_in_common(*earlier, sequence.ids);
  if (sequence.cached == 0) return;
  sequence.written = earlier->written;
  if (earlier->bookmark <= sequence.cached) sequence.bookmark = earlier->bookmark;
  const Cache& cache = generator_.cache();
  if (is_own(copy) && sequence.cached < earlier->cached)
    cache.copy_states(sequence.place(), cache.bookmark());
}

// Those at the start of the prompt that need not go through the model again. Its last token always
// does, for its logits.
int64_t Batcher::tokens_in_common(const Sequence& earlier, std::span<const int32_t> prompt) const {
  if (!rotate_alike(std::ssize(earlier.ids), std::ssize(prompt))) return 0;
  const std::span known = prompt.first(prompt.size() - 1);
  const std::span cached = std::span{earlier.ids}.first(earlier.cached);
  int64_t common = std::ranges::mismatch(known, cached).in1 - known.begin();
  // A state can go back only to its bookmark.
  if (!earlier.slots.empty() && common < earlier.cached)
    common = earlier.bookmark <= common ? earlier.bookmark : 0;
  // Once a rolling cache has wrapped around, it can go back by only one token.
  const Window window = generator_.cache().rolling_window();
  const bool is_overwritten = window && earlier.written > std::max(*window, common + 1);
  return is_overwritten ? 0 : common;
}

// Chat templates rewrite an answer once it is history, and with it the last tokens of its prompt:
// Qwen's drops the thinking and the tag that opened it. So the bookmark goes a little before those.
void Batcher::place_bookmark(Sequence& sequence) const {
  constexpr int64_t rewritten_tokens = 32;
  const int64_t place = std::ssize(sequence.ids) - rewritten_tokens;
  if (!sequence.slots.empty() && sequence.is_first_in_cache() && place > sequence.cached)
    sequence.bookmark = place;
}

// With LongRoPE, all keys of a sequence change when it outgrows the model's original length.
bool Batcher::rotate_alike(int64_t length, int64_t other_length) const {
  return std::ranges::all_of(generator_.model().config.rotaries, [&](const Rotary& rotary) {
    return rotary.long_frequencies.empty() ||
           (length > rotary.original_positions) == (other_length > rotary.original_positions);
  });
}

bool Batcher::is_idle() const {
  return std::ranges::all_of(copies_, [](const Copy& copy) { return copy.sequences.empty(); });
}

void Batcher::abandon_all() {
  for (Copy& copy : copies_) {
    copy.queued = {};
    while (!copy.sequences.empty()) copy.release(copy.sequences.back().number);
  }
}

Batcher::Turn Batcher::next_turn(Copy& copy) {
  Turn turn;
  int64_t room = generator_.layout().tile_tokens;
  for (const bool decoding : {true, false}) {
    for (Sequence& sequence : copy.sequences) {
      const int64_t waiting = std::ssize(sequence.ids) - sequence.cached;
      const int64_t count = std::min(sequence.feedable(), room);
      if (count == 0 || (waiting == 1) != decoding) continue;
      const Span positions{sequence.cached, sequence.cached + count};
      const uint64_t key = derive(derive(rules_.seed, "sampling"), sequence.number);
      turn.feeds.push_back({.ids = sequence.ids.data(),
                            .positions = positions,
                            .length = std::ssize(sequence.ids),
                            .first_row = sequence.rows.begin,
                            .first_rolling_row = sequence.rolling_rows.begin,
                            .slot = sequence.slots.begin,
                            .predicts = count == waiting,
                            .draw_key = derive(key, sequence.ids.size())});
      if (count == waiting) turn.predicting.push_back(&sequence);
      if (positions.end == sequence.bookmark) turn.reaches_bookmark = true;
      sequence.cached += count;
      sequence.written = std::max(sequence.written, sequence.cached);
      fed_tokens_ += count;
      room -= count;
    }
  }
  return turn;
}

Batcher::Step Batcher::step(bool asked_to_stop) {
  std::vector<Turn> turns;
  turns.reserve(copies_.size());
  for (Copy& copy : copies_) turns.push_back(next_turn(copy));
  const int64_t own = generator_.groups().data.index;
  const HostCollectives collectives{generator_.device().network()};
  generator_.forward(turns[own].feeds, rules_.sampling);
  const Cache& cache = generator_.cache();
  if (turns[own].reaches_bookmark) cache.copy_states(cache.bookmark(), {});

  std::vector<int32_t> report(static_cast<size_t>(generator_.most_sequences()));
  if (collectives.rank().index == generator_.predicting_rank(own))
    std::ranges::copy(generator_.chosen().first(turns[own].predicting.size()), report.begin());
  report.push_back(asked_to_stop ? 1 : 0);
  const std::vector<int32_t> reports = collectives.share_all(report);

  Step step;
  for (size_t end = report.size(); end <= reports.size(); end += report.size()) {
    step.stopped = step.stopped || reports[end - 1] == 1;
  }
  for (int64_t copy = 0; copy < std::ssize(copies_); ++copy) {
    const size_t first = step.tokens.size();
    auto id = reports.begin() + generator_.predicting_rank(copy) * std::ssize(report);
    for (Sequence* sequence : turns[copy].predicting) {
      if (*id == Sampling::no_token)
        fail(Failure::run, "The model's logits are not finite. Check its weights.");
      sequence->ids.push_back(*id++);
      if (!rotate_alike(sequence->cached, std::ssize(sequence->ids))) sequence->cached = 0;
      const bool is_stop = rules_.stop_tokens.contains(sequence->ids.back());
      step.tokens.push_back(
          {.number = sequence->number,
           .id = sequence->ids.back(),
           .is_stop = is_stop,
           .is_last = is_stop || std::ssize(sequence->ids) == sequence->rows.size()});
    }
    for (const Token& token : std::span{step.tokens}.subspan(first)) {
      if (token.is_last) finish(copies_[copy], token.number);
    }
    share_prompts(copies_[copy]);
    start_queued_in_free_room(copies_[copy]);
  }
  return step;
}

}  // namespace longtune
