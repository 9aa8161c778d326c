#pragma once

#include "parallel/store.h"

namespace longtune {

// This rank's tiles in some rounds of the zigzag, usually in one.
struct Tile {
  Span rounds;
  Span held;  // where they lie among the rank's own tokens
  Span next;  // the same for the tile that comes next, which is prefetched

  int64_t rows() const { return held.size(); }
};

// A matrix with a row for each of the rank's tokens, reached tile by tile.
class Tiled {
 public:
  // Each token takes `rows_a_token` rows of the store, from `first_row` on. Without a first row the
  // store holds only the tile in use.
  Tiled(Store& store, std::optional<int64_t> first_row, int64_t rows_a_token = 1)
      : store_(&store), first_row_(first_row), rows_a_token_(rows_a_token) {}

  PendingLease read(const Tile& tile) const { return store_->acquire(piece(tile), Access::read); }
  PendingLease write(const Tile& tile) const { return store_->acquire(piece(tile), Access::write); }
  PendingLease update(const Tile& tile) const {
    return store_->acquire(piece(tile), Access::update);
  }

 private:
  Piece piece(const Tile& tile) const {
    const auto rows_of = [&](Span tokens) {
      return Span{tokens.begin * rows_a_token_, tokens.end * rows_a_token_}.shifted(
          first_row_.value_or(0));
    };
    if (!first_row_) return {.rows = rows_of({0, tile.rows()}), .fold = rows_a_token_};
    return {.rows = rows_of(tile.held), .next = rows_of(tile.next), .fold = rows_a_token_};
  }

  Store* store_;
  std::optional<int64_t> first_row_;
  int64_t rows_a_token_;
};

}  // namespace longtune
