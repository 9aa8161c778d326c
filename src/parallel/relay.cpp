#include "parallel/relay.h"

namespace longtune {

void each_round(const Pass& pass, Direction direction,
                const std::function<void(const Round&)>& body) {
  const Zigzag& zigzag = pass.sequence.zigzag();
  const auto round_at = [&](int64_t step) {
    const int64_t index = direction == Direction::forward ? step : zigzag.rounds().end - 1 - step;
    return Span{index, index + 1};
  };
  const auto tokens = [&](int64_t step) { return zigzag.tokens(round_at(step)).size(); };
  pass.device.repeat(zigzag.rounds(), tokens, [&](int64_t step) {
    pass.between_tiles();
    const int64_t index = round_at(step).begin;
    Round round{.tile = pass.tile(round_at(step), round_at(step + 1)), .turns = {}};
    for (int64_t turn = 0; turn < pass.groups.context.size; ++turn) {
      const int64_t member = zigzag.turn(turn, index);
      const Span tile = zigzag.tile(member, index);
      if (!tile.empty()) round.turns.push_back({.member = member, .tokens = tile.size()});
    }
    if (!round.turns.empty()) body(round);
  });
}

StateRelay::StateRelay(const Pass& pass, const DeltaHeads& heads, Direction direction)
    : pass_(pass),
      heads_(heads),
      direction_(direction),
      scope_(pass.device.arena(Space::device)),
      carried_(
          scope_.take("relay.state", pass.precision.wide, heads.state_rows(), heads.value_dim)) {
  pass.kernels().fill(carried_, 0);
  if (pass.groups.context.alone()) return;
  own_ = scope_.take("relay.own_state", carried_.dtype(), carried_.rows(), carried_.columns());
  parcels_ = scope_.take("relay.maps", carried_.dtype(), pass.groups.context.size,
                         heads.state_rows() * (heads.key_dim + heads.value_dim));
}

Tensor StateRelay::reach(const Round& round, const std::function<void(StateMap)>& write_map) {
  if (pass_.groups.context.alone()) return carried_;
  write_map(map_of(pass_.groups.context.index));
  listen(round);
  return own_;
}

// Each map's offset becomes the state that leaves its tile.
void StateRelay::listen(const Round& round) {
  Kernels& kernels = pass_.kernels();
  gather_directly(pass_.device, pass_.groups.context, [&](int64_t member) {
    return round.has_tile_of(member) ? parcel_of(member) : Tensor{};
  });
  const bool is_forward = direction_ == Direction::forward;
  std::vector<Round::Turn> turns = round.turns;
  if (!is_forward) std::ranges::reverse(turns);
  Tensor state = carried_;
  for (const Round::Turn& turn : turns) {
    if (turn.member == pass_.groups.context.index) kernels.convert(own_, state);
    const auto [matrix, offset] = map_of(turn.member);
    kernels.add_head_products(offset, is_forward ? matrix : transposed(matrix), state,
                              heads_.value_heads);
    state = offset;
  }
  kernels.convert(carried_, state);
}

StateMap StateRelay::map_of(int64_t member) const {
  const Tensor parcel = parcel_of(member);
  const int64_t rows = heads_.state_rows();
  const int64_t edge = rows * heads_.key_dim;
  return {.matrix = parcel.slice_columns({0, edge}).reshaped(rows, heads_.key_dim),
          .offset = parcel.slice_columns({edge, parcel.size()}).reshaped(rows, heads_.value_dim)};
}

HaloRelay::HaloRelay(const Pass& pass, int64_t rows, int64_t columns)
    : pass_(pass), rows_(rows), scope_(pass.device.arena(Space::device)) {
  const auto take = [&](std::string_view name, int64_t halos) {
    return scope_.take(name, pass.precision.wide, halos * rows, columns);
  };
  carried_ = take("relay.halo", 1);
  line_ = take("relay.line", pass.groups.context.size + 1);
  parcels_ = take("relay.d_halos", pass.groups.context.size);
  pass.kernels().fill(carried_, 0);
}

Tensor HaloRelay::reach(const Round& round, Tensor x) {
  Kernels& kernels = pass_.kernels();
  const Places places = places_in(round);
  const Span own = places.tails[pass_.groups.context.index];
  kernels.convert(line_.first(rows_), carried_);
  if (!own.empty()) kernels.convert(line_.slice(own), x.last(own.size()));
  gather_directly(pass_.device, pass_.groups.context,
                  [&](int64_t member) { return line_.slice(places.tails[member]); });
  kernels.convert(carried_, line_.slice(places.last));
  return own.empty() ? Tensor{} : halo_before(own);
}

// The steps of `reach` in reverse, with a sum wherever that reads a row twice.
void HaloRelay::hand_back(const Round& round, Tensor d_x) {
  Kernels& kernels = pass_.kernels();
  const Places places = places_in(round);
  gather_directly(pass_.device, pass_.groups.context, [&](int64_t member) {
    return round.has_tile_of(member) ? parcel_of(member) : Tensor{};
  });
  kernels.fill(line_, 0);
  kernels.convert(line_.slice(places.last), carried_);
  for (const Round::Turn& turn : round.turns)
    kernels.add(halo_before(places.tails[turn.member]), parcel_of(turn.member));
  const Span own = places.tails[pass_.groups.context.index];
  if (!own.empty()) kernels.add(d_x.last(own.size()), line_.slice(own));
  kernels.convert(carried_, line_.first(rows_));
}

HaloRelay::Places HaloRelay::places_in(const Round& round) const {
  Places places{.tails = std::vector<Span>(pass_.groups.context.size), .last = {0, rows_}};
  for (const Round::Turn& turn : round.turns) {
    const int64_t rows = std::min(turn.tokens, rows_);
    places.tails[turn.member] = Span{0, rows}.shifted(places.last.end);
    places.last = places.last.shifted(rows);
  }
  return places;
}

}  // namespace longtune
