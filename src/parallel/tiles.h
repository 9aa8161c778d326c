#pragma once

#include "parallel/store.h"

namespace longtune {

// This rank's tiles in some rounds of the zigzag, usually in one.
struct Tile {
  Span rounds;
  Span held;  // where they lie among the rank's own tokens
  Span next;  // the same for the tile that comes next, which is prefetched
  Span next_rounds;

  int64_t rows() const { return held.size(); }
};

// A matrix with a row for each of the rank's tokens, or for each of its tiles. It is reached tile
// by tile.
class Tiled {
 public:
  enum class Rows { tokens, tiles };

  // Each of its rows takes `fold` rows of the store, from `first_row` on. Without a first row the
  // store holds only the tile in use.
  Tiled(Store& store, std::optional<int64_t> first_row, int64_t fold = 1, Rows rows = Rows::tokens)
      : store_(&store), first_row_(first_row), fold_(fold), rows_(rows) {}

  PendingLease read(const Tile& tile) const { return store_->acquire(piece(tile), Access::read); }
  PendingLease write(const Tile& tile) const { return store_->acquire(piece(tile), Access::write); }
  PendingLease update(const Tile& tile) const {
    return store_->acquire(piece(tile), Access::update);
  }

 private:
  Piece piece(const Tile& tile) const {
    const auto in_store = [&](Span rows) {
      return Span{rows.begin * fold_, rows.end * fold_}.shifted(first_row_.value_or(0));
    };
    const auto piece_of = [&](Span rows, Span next) {
      return Piece{.rows = in_store(rows), .next = in_store(next), .fold = fold_};
    };
    if (!first_row_) return piece_of({0, tile.rows()}, {});
    if (rows_ == Rows::tokens) return piece_of(tile.held, tile.next);
    return piece_of(tile.rounds, tile.next.empty() ? Span{} : tile.next_rounds);
  }

  Store* store_;
  std::optional<int64_t> first_row_;
  int64_t fold_;
  Rows rows_;
};

}  // namespace longtune
