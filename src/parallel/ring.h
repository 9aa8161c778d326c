#pragma once

#include <array>

#include "parallel/blocks.h"
#include "parallel/pass.h"

namespace longtune {

// Some rank's tiles of some rounds.
struct Hand {
  int64_t holder = 0;  // in the context group
  Span rounds;
};

// The order of attention over a row. A group of query tiles stays on each rank while the keys pass
// by, a hand at a time: first the rank's own, and then at hop h that of the rank h places back.
// Every rank of the ring goes through the same groups and hands. One rank is a ring of one.
class Ring {
 public:
  Ring(const Pass& pass, Reach reach)
      : pass_(pass), zigzag_(pass.sequence.zigzag()), mask_{pass.sequence.boundaries(), reach} {}

  const Pass& pass() const { return pass_; }
  const Group& members() const { return pass_.groups.context; }
  Span held(Hand hand) const { return zigzag_.held(hand.holder, hand.rounds); }

  // Both call `body(tile)`: for each group of queries, and for each hand that any rank's group
  // sees.
  void each_group(const std::function<void(const Tile&)>& body) const;
  void each_hand(const Tile& group, const std::function<void(const Tile&)>& body) const;

  // The tiles of a hand that a rank's group of queries sees.
  Hand seen(Hand queries, Hand keys) const;

  // Calls `body(block)` for each block between them. Its spans count from the first of each.
  void each_block(Hand queries, Hand keys, const std::function<void(const Block&)>& body) const;

 private:
  using Kind = std::array<int64_t, 3>;

  Span group_rounds(int64_t group) const;
  Span hands_seen_by(Span rounds) const;
  Span rounds_of(Span hands) const;
  bool within_window(Span tokens) const;
  Kind group_kind(int64_t group) const;
  Kind hand_kind(Span queries, int64_t hand) const;

  const Pass& pass_;
  const Zigzag& zigzag_;
  PackedMask mask_;
};

// One hand's way round the ring. Each rank sends its own keys straight to whichever rank needs them
// next, while it computes with those that came before.
class KeyExchange {
 public:
  struct Keys {
    Hand hand;
    Tensor values;  // (keys | values)
  };

  // `own` are this rank's keys of the hand. They must last until the last hop has been received.
  KeyExchange(const Ring& ring, const Tile& group, const Tile& hand, Tensor own);

  // For each hop from 1 on, in turn. The keys last until the next call, and may be none.
  Keys receive(int64_t hop);

  // What this rank gets at a hop, and what it gives.
  Hand coming(int64_t hop) const;
  Hand going(int64_t hop) const;
  // Of a matrix with a row for each of this rank's tokens of the hand, those of a part of it.
  Tensor rows_of(Tensor matrix, Hand part) const;

 private:
  void start(int64_t hop);
  Tensor inbox(int64_t hop) const;

  const Ring& ring_;
  Span group_;
  Tile hand_;
  Tensor own_;
  Scratch scratch_;
  std::array<Tensor, 2> inboxes_;
  Ticket ticket_;
};

// The way back of a circuit's gradients, each while the next hop is computed.
class GradientReturn {
 public:
  // `own` are the gradients of this rank's keys of the hand, wide.
  GradientReturn(const Ring& ring, const KeyExchange& key_exchange, Tensor own);

  // Zeros, for the gradients of the keys that came at this hop.
  Tensor begin(int64_t hop) const;
  void send(int64_t hop);
  // Adds what has come back so far.
  void settle();

 private:
  Tensor outbox(int64_t hop) const;

  const Ring& ring_;
  const KeyExchange& key_exchange_;
  Tensor own_;
  Scratch scratch_;
  std::array<Tensor, 2> outboxes_;
  Tensor inbox_;
  Tensor awaited_;  // the rows of `own_` that the inbox is for
  Ticket ticket_;
};

}  // namespace longtune
