#pragma once

#include <set>

#include "generate/generator.h"

namespace longtune {

struct AnswerRules {
  Sampling sampling;
  std::set<int32_t> stop_tokens;
  uint64_t seed = 0;
};

// Answers many prompts at once, and takes new ones in as others end. Every rank makes the same
// calls and follows the sequences of all copies of the model, so only new tokens need to travel.
class Batcher {
 public:
  struct Token {
    int64_t number;  // of the prompt
    int32_t id;
    bool is_stop;
    bool is_last;
  };
  struct Step {
    std::vector<Token> tokens;
    bool stopped = false;  // whether any rank was asked to stop
  };

  Batcher(Generator& generator, AnswerRules rules);

  // False if there is no room for it now. `number` seeds its random draws. The answer ends at the
  // latest when the sequence has `length_limit` tokens.
  bool admit(int64_t number, std::span<const int32_t> prompt, int64_t length_limit) {
    return admit({number, number + 1}, prompt, length_limit);
  }
  // The same for a group of answers to one prompt, if there is room for any. All of the prompt but
  // its last token goes through the model once. Answers without room start when others have ended.
  bool admit(Span numbers, std::span<const int32_t> prompt, int64_t length_limit);
  bool is_idle() const;
  // Decodes one token for each sequence whose prompt is cached, and fills the rest of a tile with
  // the other sequences' prompts.
  Step step(bool asked_to_stop);
  void abandon_all();

  // The tokens that have gone through the model so far.
  int64_t fed_tokens() const { return fed_tokens_; }

 private:
  // Until a group's prompt is cached, its first sequence feeds it, and the others wait.
  enum class Role { independent, leads, follows };

  struct Sequence {
    int64_t number = 0;
    int64_t group = 0;          // the number of its first sequence
    int64_t shared_tokens = 0;  // those of the prompt that the group computes once
    Role role = Role::independent;
    std::vector<int32_t> ids = {};
    Span rows;          // of the caches
    Span rolling_rows;  // of those that roll, if any does
    Span slots;         // one, if the model has recurrent layers
    int64_t cached = 0;
    int64_t written = 0;  // the most that were ever cached in these rows
    // The cache's bookmark holds the states after so many tokens, once those are cached.
    int64_t bookmark = 0;

    // The most tokens that its next feed may have.
    int64_t feedable() const;
    Cache::Place place() const { return {rows.begin, rolling_rows.begin, slots.begin}; }
    // Only such a sequence has a bookmark, and can take over from another.
    bool is_first_in_cache() const {
      return rows.begin == 0 && rolling_rows.begin == 0 && slots.begin == 0;
    }
  };
  struct Copy {
    std::vector<Sequence> sequences;  // the oldest first
    // The last sequence at the start of the cache, while its tokens lie there: a chat's history.
    std::optional<Sequence> left_behind;

    // The answers of one group that have no room yet. The cache's bookmark is then that group's.
    Span queued;
    int64_t queued_group = 0;

    bool has_queued(const Sequence& sequence) const {
      return !queued.empty() && sequence.group == queued_group;
    }
    std::optional<Span> room_for(int64_t count, Span Sequence::*part, int64_t all_rows) const;
    void release(int64_t number);
  };
  struct Turn {
    std::vector<Feed> feeds;
    std::vector<Sequence*> predicting;
    bool reaches_bookmark = false;
  };

  std::optional<Sequence> with_room_in(const Copy& copy, int64_t length_limit) const;
  bool is_own(const Copy& copy) const { return &copy == &copies_[generator_.groups().data.index]; }
  void start_group(Copy& copy, Sequence first, Span numbers) const;
  void share_prompts(Copy& copy) const;
  bool holds_prompt(const Sequence& sequence) const;
  void start_queued(Copy& copy, Sequence& sequence, const Sequence& sibling) const;
  void start_queued_in_free_room(Copy& copy) const;
  void finish(Copy& copy, int64_t number) const;
  void take_over_history(Sequence& sequence, Copy& copy) const;
  int64_t tokens_in_common(const Sequence& earlier, std::span<const int32_t> prompt) const;
  void place_bookmark(Sequence& sequence) const;
  bool rotate_alike(int64_t length, int64_t other_length) const;
  Turn next_turn(Copy& copy);

  Generator& generator_;
  AnswerRules rules_;
  std::vector<Copy> copies_;
  int64_t fed_tokens_ = 0;
};

}  // namespace longtune
