// How a Batcher gives several answers to a prompt that it has computed once.
#include <algorithm>

#include "core/error.h"
#include "generate/batcher.h"

namespace longtune {

// A group never takes over history, so that its answers do not depend on what was asked before.
void Batcher::start_group(Copy& copy, Sequence first, Span numbers) const {
  const Cache& cache = generator_.cache();
  ensure(cache.bookmarks_windows() || !cache.rolling_window(), "the cache is made for groups");
  copy.left_behind.reset();
  for (Sequence& other : copy.sequences) other.bookmark = 0;

  first.shared_tokens = std::ssize(first.ids) - 1;
  first.role = Role::leads;
  copy.sequences.push_back(first);
  for (++numbers.begin; !numbers.empty(); ++numbers.begin) {
    std::optional<Sequence> next = with_room_in(copy, first.rows.size());
    if (!next) break;
    next->number = numbers.begin;
    next->group = first.group;
    next->shared_tokens = first.shared_tokens;
    next->role = Role::follows;
    next->ids = first.ids;
    copy.sequences.push_back(std::move(*next));
  }
  copy.queued = numbers;
  copy.queued_group = first.group;
  share_prompts(copy);  // A prompt of one token has nothing to wait for.
}

void Batcher::share_prompts(Copy& copy) const {
  const Cache& cache = generator_.cache();
  for (Sequence& leader : copy.sequences) {
    if (leader.role != Role::leads || leader.cached < leader.shared_tokens) continue;
    leader.role = Role::independent;
    if (is_own(copy) && copy.has_queued(leader))
      cache.copy_passing(cache.bookmark(), leader.place(), leader.cached);
    for (Sequence& follower : copy.sequences) {
      if (follower.role != Role::follows || follower.group != leader.group) continue;
      follower.role = Role::independent;
      follower.cached = follower.written = leader.cached;
      if (!is_own(copy)) continue;
      cache.copy_lasting(follower.place(), leader.place(), leader.cached);
      cache.copy_passing(follower.place(), leader.place(), leader.cached);
    }
  }
}

// Whether its rows begin with the keys that an answer starts from.
bool Batcher::holds_prompt(const Sequence& sequence) const {
  return sequence.cached >= sequence.shared_tokens &&
         rotate_alike(sequence.shared_tokens + 1, std::ssize(sequence.ids));
}

// `sequence` has its room, and becomes the next queued answer. `sibling` may be that very sequence.
// If LongRoPE has changed the sibling's keys, the prompt is computed again.
void Batcher::start_queued(Copy& copy, Sequence& sequence, const Sequence& sibling) const {
  const Cache& cache = generator_.cache();
  const int64_t cached = holds_prompt(sibling) ? sibling.shared_tokens : 0;
  if (is_own(copy)) {
    if (&sequence != &sibling) cache.copy_lasting(sequence.place(), sibling.place(), cached);
    cache.copy_passing(sequence.place(), cache.bookmark(), cached);
  }
  sequence.number = copy.queued.begin++;
  sequence.group = sibling.group;
  sequence.shared_tokens = sibling.shared_tokens;
  sequence.ids = std::vector(sibling.ids.begin(), sibling.ids.begin() + sibling.shared_tokens + 1);
  sequence.cached = sequence.written = cached;
  copy.left_behind.reset();
}

void Batcher::start_queued_in_free_room(Copy& copy) const {
  const auto can_share = [&](const Sequence& sequence) {
    return copy.has_queued(sequence) && sequence.role == Role::independent &&
           holds_prompt(sequence);
  };
  while (true) {
    const auto sibling = std::ranges::find_if(copy.sequences, can_share);
    if (sibling == copy.sequences.end()) return;
    std::optional<Sequence> next = with_room_in(copy, sibling->rows.size());
    if (!next) return;
    start_queued(copy, *next, *sibling);
    copy.sequences.push_back(std::move(*next));
  }
}

// A queued answer takes the room of a sibling that ends, so the group's prompt stays in the cache.
void Batcher::finish(Copy& copy, int64_t number) const {
  Sequence& ended = *std::ranges::find(copy.sequences, number, &Sequence::number);
  if (copy.has_queued(ended)) {
    start_queued(copy, ended, ended);
  } else {
    copy.release(number);
  }
}

}  // namespace longtune
