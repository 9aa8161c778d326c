#pragma once

#include <array>

#include "parallel/blocks.h"
#include "parallel/pass.h"

namespace longtune {

// One rank's tiles in some consecutive rounds of the zigzag.
struct RankTiles {
  int64_t rank = 0;  // in the context group
  Span rounds;
};

// Tiles of keys, without the tokens at either end that no query sees.
struct KeyTiles : RankTiles {
  Span held;  // the remaining tokens, as rows among their rank's own
};

// The order of attention over a packed sequence. A group of query tiles stays on each rank while
// the keys pass by, one chunk at a time. A chunk is the key tiles that travel together. The rank's
// own come first, and then at hop h those of the rank h places back. Every rank goes through the
// same groups and chunks. A single device is a ring of one.
class Ring {
 public:
  Ring(const Pass& pass, Reach reach)
      : pass_(pass), zigzag_(pass.sequence.zigzag()), mask_{pass.sequence.boundaries(), reach} {}

  const Pass& pass() const { return pass_; }
  const Group& members() const { return pass_.groups.context; }
  Span held(RankTiles tiles) const { return zigzag_.held(tiles.rank, tiles.rounds); }

  // Both call `body(tile)`: one for each group of queries, and the other for each chunk of keys
  // that the group sees on any rank.
  void each_group(const std::function<void(const Tile&)>& body) const;
  void each_key_chunk(const Tile& group, const std::function<void(const Tile&)>& body) const;

  // The block of a group that has no other: one tile that sees only itself, on a ring of one. No
  // earlier group sees its keys.
  std::optional<Block> lone_block(Span rounds) const;

  KeyTiles all_keys(RankTiles tiles) const { return {tiles, held(tiles)}; }
  // From the first of the keys that the queries see, to the last.
  KeyTiles seen(RankTiles queries, RankTiles keys) const;

  // Calls `body(block)` for each block between these tiles. Its spans count from the first query
  // and the first key that is not left out.
  void each_block(RankTiles queries, KeyTiles keys,
                  const std::function<void(const Block&)>& body) const;

 private:
  // Groups of queries, or chunks of keys, whose work is of one kind are rehearsed as one.
  struct WorkKind {
    enum class Pattern { irregular, growing, sliding, before_queries, after_queries };

    Pattern pattern = Pattern::irregular;
    int64_t first_token = 0;  // of the sample that the tiles lie in
    int64_t tile_tokens = 0;
    int64_t index = 0;  // of an irregular group or chunk, which is like no other

    bool operator==(const WorkKind&) const = default;
  };

  Span group_rounds(int64_t group) const;
  Span chunks_seen_by(Span rounds) const;
  Span rounds_of(Span chunks) const;
  bool within_window(Span tokens) const;
  WorkKind group_kind(int64_t group) const;
  WorkKind chunk_kind(Span queries, int64_t chunk) const;

  const Pass& pass_;
  const Zigzag& zigzag_;
  PackedMask mask_;
};

// Passes one chunk of keys around the ring. Each rank sends its own keys straight to the rank that
// needs them next, while it computes with those that it has just received.
class KeyExchange {
 public:
  struct Keys {
    KeyTiles tiles;
    Tensor values;  // (keys | values)
  };

  // `own` holds this rank's keys of the chunk. It must last until the last hop has been received.
  KeyExchange(const Ring& ring, const Tile& group, const Tile& chunk, Tensor own);

  // Call it for each hop in turn, from 1 on. The keys are valid until the next call, and may be
  // empty.
  Keys receive(int64_t hop);

  // The keys that this rank receives at a hop, and those that it sends.
  KeyTiles coming(int64_t hop) const;
  KeyTiles going(int64_t hop) const;
  // The rows of `part`, in a matrix that has a row for each of this rank's tokens of the chunk.
  Tensor rows_of(Tensor matrix, KeyTiles part) const;

 private:
  void start(int64_t hop);
  Tensor inbox(int64_t hop) const;

  const Ring& ring_;
  Span group_;
  Tile chunk_;
  Tensor own_;
  Scratch scratch_;
  std::array<Tensor, 2> inboxes_;
  Ticket ticket_;
};

// Sends the gradients of a KeyExchange's keys back to their owners, each while the next hop is
// computed.
class GradientReturn {
 public:
  // `own` is wide, and holds the gradients of this rank's keys of the chunk.
  GradientReturn(const Ring& ring, const KeyExchange& key_exchange, Tensor own);

  // A buffer of zeros, for the gradients of the keys that came at this hop.
  Tensor begin(int64_t hop) const;
  void send(int64_t hop);
  // Adds the gradients that have come back so far.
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
