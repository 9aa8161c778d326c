#pragma once

#include "parallel/store.h"

namespace longtune {

// A rank's tiles of some rounds of the deal, usually of one.
struct Tile {
  Span rounds;
  Span held;  // among the rank's own tokens
  Span next;  // the same, of what its loop visits next

  int64_t rows() const { return held.size(); }
};

// A matrix with a row for each of the rank's tokens, reached tile by tile.
class Tiled {
 public:
  // The tokens are the store's rows from `first_row` on. Without a first row the store holds only
  // the tile in use.
  Tiled(Store& store, std::optional<int64_t> first_row) : store_(&store), first_row_(first_row) {}

  Lease read(const Tile& tile) const { return store_->acquire(piece(tile), Access::read); }
  Lease write(const Tile& tile) const { return store_->acquire(piece(tile), Access::write); }
  Lease update(const Tile& tile) const { return store_->acquire(piece(tile), Access::update); }

 private:
  Piece piece(const Tile& tile) const {
    if (!first_row_) return {{0, tile.rows()}, {}};
    return {tile.held.shifted(*first_row_), tile.next.shifted(*first_row_)};
  }

  Store* store_;
  std::optional<int64_t> first_row_;
};

}  // namespace longtune
