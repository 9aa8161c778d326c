#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "parallel/pass.h"

namespace longtune {

// How a recurrence gets from tile to tile. The tiles stay where the zigzag has dealt them, and the
// ranks work through them round by round, all at once. A single device is a ring of one.

// One round, in which each context-parallel rank has a tile. The tiles are neighbours.
struct Round {
  struct Turn {
    int64_t member;  // of the context group
    int64_t tokens;
  };

  Tile tile;                // this rank's, which may be empty
  std::vector<Turn> turns;  // of the tiles that are not empty, in the order of their tokens

  bool has_tile_of(int64_t member) const {
    return std::ranges::count(turns, member, &Turn::member) > 0;
  }
};

// Calls `body(round)` for each round that has tokens, from the first or from the last. All ranks
// get the same rounds, and in each must call the same relays in the same order.
void each_round(const Pass& pass, Direction direction,
                const std::function<void(const Round&)>& body);

// Carries a delta rule's state forward, or its gradient backward. Each rank reduces its tile to a
// map of the state, and sends that to the others. Each then applies all the maps in turn, which is
// little work, and so no rank waits for another's recurrence.
class StateRelay {
 public:
  StateRelay(const Pass& pass, const DeltaHeads& heads, Direction direction);

  // The state that reaches this rank's tile, which the caller must take through the tile in place.
  // `write_map` is called only on a ring. Backward, the map's matrix is still the forward one.
  Tensor reach(const Round& round, const std::function<void(StateMap)>& write_map);
  // In its place, for a rank whose tile is empty.
  void listen(const Round& round);

 private:
  Tensor parcel_of(int64_t member) const { return parcels_.slice({member, member + 1}); }
  StateMap map_of(int64_t member) const;

  const Pass& pass_;
  DeltaHeads heads_;
  Direction direction_;
  Scope scope_;
  Tensor carried_;  // between two rounds
  Tensor own_;
  Tensor parcels_;  // a map in each row
};

// Carries the last few rows before a tile, which a causal convolution reads, or their gradients.
// Tiles may be shorter than that halo, which then comes from several ranks.
class HaloRelay {
 public:
  HaloRelay(const Pass& pass, int64_t rows, int64_t columns);

  // Forward: takes the tile's rows, which may be none, and gives the wide halo before them.
  Tensor reach(const Round& round, Tensor x);

  // Backward: the caller writes its halo's gradient here. `hand_back` then sends that to the
  // earlier tiles, and adds to d_x what later ones have sent. d_x may be empty.
  Tensor d_halo() const { return parcel_of(pass_.groups.context.index); }
  void hand_back(const Round& round, Tensor d_x);

 private:
  // The rows of the line that each member's last rows take, and the last halo of the line.
  struct Places {
    std::vector<Span> tails;
    Span last;
  };

  Places places_in(const Round& round) const;
  Tensor halo_before(Span tail) const { return line_.slice({tail.begin - rows_, tail.begin}); }
  Tensor parcel_of(int64_t member) const {
    return parcels_.slice(Span{0, rows_}.shifted(member * rows_));
  }

  const Pass& pass_;
  int64_t rows_;
  Scope scope_;
  Tensor carried_;  // between two rounds
  Tensor line_;     // the carried rows, and then the last rows of each tile in turn
  Tensor parcels_;  // each member's gradient of its halo
};

}  // namespace longtune
