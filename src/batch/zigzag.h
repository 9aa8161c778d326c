#pragma once

#include "core/layout.h"

namespace longtune {

// A packed sequence, cut into near-equal tiles that are dealt to the ranks of a ring. In each round
// every rank gets one tile, and the rounds go back and forth (0 1 2, 2 1 0), so that after each
// pair of rounds all ranks have the same causal work. A short sequence's last tiles are empty.
class Zigzag {
 public:
  Zigzag(int64_t tokens, const Layout& layout)
      : tokens_(tokens),
        ranks_(layout.mesh.context),
        tiles_(round_up(divide_up(tokens, layout.tile_tokens), layout.key_chunk_tiles() * ranks_)) {
  }

  Span rounds() const { return {0, tiles_ / ranks_}; }
  int64_t round_of(int64_t token) const {
    const int64_t in_long_tiles = long_tiles() * (short_size() + 1);
    return (token < in_long_tiles ? token / (short_size() + 1)
                                  : long_tiles() + (token - in_long_tiles) / short_size()) /
           ranks_;
  }

  // Which tile of a round a rank has. It is also the rank that has a tile.
  int64_t turn(int64_t rank, int64_t round) const {
    return round % 2 == 0 ? rank : ranks_ - 1 - rank;
  }
  // Tokens of the sequence: one rank's in a round, and those of all ranks in some rounds.
  Span tile(int64_t rank, int64_t round) const { return tile(round * ranks_ + turn(rank, round)); }
  Span tokens(Span rounds) const {
    return {tile(rounds.begin * ranks_).begin, tile(rounds.end * ranks_ - 1).end};
  }

  // Where a rank's tiles of these rounds lie among its own tokens, which it holds end to end.
  Span held(int64_t rank, Span some) const {
    if (some.empty()) return {};
    const int64_t mixed = long_tiles() / ranks_;
    const int64_t own_long = mixed + (turn(rank, mixed) < long_tiles() % ranks_ ? 1 : 0);
    const auto start = [&](int64_t round) {
      return round * short_size() + std::min(round, own_long);
    };
    return {start(some.begin), start(some.end)};
  }

  // The size of every tile in these rounds, or -1 if they differ.
  int64_t common_size(Span some) const {
    const int64_t size = tile(some.begin * ranks_).size();
    return size == tile(some.end * ranks_ - 1).size() ? size : -1;
  }

 private:
  Span tile(int64_t index) const { return Span{0, tokens_}.share(index, tiles_); }
  int64_t short_size() const { return tokens_ / tiles_; }
  int64_t long_tiles() const { return tokens_ % tiles_; }

  int64_t tokens_;
  int64_t ranks_;
  int64_t tiles_;
};

}  // namespace longtune
