#include "parallel/ring.h"

namespace longtune {
namespace {

// Room for another rank's hand. A ring of one needs none.
Scratch room_for_hands(const Ring& ring) {
  const int64_t tokens = ring.members().alone() ? 0 : ring.pass().layout.hand_tokens();
  return {ring.pass(), tokens, tokens};
}

}  // namespace

void Ring::each_group(const std::function<void(const Tile&)>& body) const {
  const int64_t groups = divide_up(zigzag_.rounds().size(), pass_.layout.group_tiles());
  const auto kind = [&](int64_t group) { return group_kind(group); };
  pass_.device.repeat_growing({0, groups}, kind, [&](int64_t group) {
    body(pass_.tile(group_rounds(group), group_rounds(group + 1)));
  });
}

void Ring::each_hand(const Tile& group, const std::function<void(const Tile&)>& body) const {
  const Span hands = hands_seen_by(group.rounds);
  const Span queries = zigzag_.tokens(group.rounds);
  const auto kind = [&](int64_t hand) { return hand_kind(queries, hand); };
  pass_.device.repeat(hands, kind, [&](int64_t hand) {
    pass_.between_tiles();
    Span next{hand + 1, hands.end};
    if (next.empty()) {
      next = hands_seen_by(group.rounds.shifted(group.rounds.size()).overlap(zigzag_.rounds()));
    }
    body(pass_.tile(rounds_of({hand, hand + 1}), rounds_of(next.part(0, 1))));
  });
}

Hand Ring::seen(Hand queries, Hand keys) const {
  Span rounds{keys.rounds.end, keys.rounds.begin};
  for (int64_t query = queries.rounds.begin; query < queries.rounds.end; ++query) {
    const Span visible = mask_.seen_by(zigzag_.tile(queries.holder, query));
    for (int64_t key = keys.rounds.begin; key < keys.rounds.end; ++key) {
      if (visible.overlap(zigzag_.tile(keys.holder, key)).empty()) continue;
      rounds = {std::min(rounds.begin, key), std::max(rounds.end, key + 1)};
    }
    if (rounds == keys.rounds) break;
  }
  return {keys.holder, rounds};
}

void Ring::each_block(Hand queries, Hand keys,
                      const std::function<void(const Block&)>& body) const {
  int64_t keys_before = 0;
  for (int64_t key = keys.rounds.begin; key < keys.rounds.end; ++key) {
    const Span key_tile = zigzag_.tile(keys.holder, key);
    int64_t queries_before = 0;
    for (int64_t query = queries.rounds.begin; query < queries.rounds.end; ++query) {
      const Span query_tile = zigzag_.tile(queries.holder, query);
      for (Block& block : mask_.blocks_between(query_tile, key_tile)) {
        block.queries = block.queries.shifted(queries_before - query_tile.begin);
        block.keys = block.keys.shifted(keys_before - key_tile.begin);
        body(block);
      }
      queries_before += query_tile.size();
    }
    keys_before += key_tile.size();
  }
}

Span Ring::group_rounds(int64_t group) const {
  return zigzag_.rounds().part(group, pass_.layout.group_tiles());
}

Span Ring::hands_seen_by(Span rounds) const {
  const Span keys = rounds.empty() ? Span{} : mask_.seen_by(zigzag_.tokens(rounds));
  if (keys.empty()) return {};
  const int64_t size = pass_.layout.hand_tiles();
  return {zigzag_.round_of(keys.begin) / size, zigzag_.round_of(keys.end - 1) / size + 1};
}

Span Ring::rounds_of(Span hands) const {
  return {hands.begin * pass_.layout.hand_tiles(), hands.end * pass_.layout.hand_tiles()};
}

bool Ring::within_window(Span tokens) const {
  return tokens.size() <= mask_.reach.window.value_or(tokens.size());
}

// Whole groups of one sample grow evenly until a window cuts them, and are alike once it slides.
Ring::Kind Ring::group_kind(int64_t group) const {
  const Span rounds = group_rounds(group);
  const Span queries = zigzag_.tokens(rounds);
  const int64_t size = zigzag_.common_size(rounds);
  const Kind unique{-1, group};
  if (size <= 0 || rounds.size() < pass_.layout.group_tiles()) return unique;
  const Span sample = mask_.sample_around(queries.begin);
  if (!sample.holds(queries)) return unique;
  if (within_window({sample.begin, mask_.reach.bidirectional ? sample.end : queries.end})) {
    return {sample.begin, size, 0};
  }
  const Span near = rounds_of(hands_seen_by(rounds));
  const Span keys = zigzag_.tokens(near);
  const bool slides = keys.begin > sample.begin && keys.end < sample.end;
  return slides && zigzag_.common_size(near) == size ? Kind{sample.begin, size, 1} : unique;
}

// Hands on one side of the queries are alike if the same queries see all of them.
Ring::Kind Ring::hand_kind(Span queries, int64_t hand) const {
  const Span rounds = rounds_of({hand, hand + 1});
  const Span keys = zigzag_.tokens(rounds);
  const Span sample = mask_.sample_around(keys.begin);
  const int64_t size = zigzag_.common_size(rounds);
  const bool seen_whole =
      sample.holds(keys) && keys.overlap(queries).empty() &&
      within_window({std::min(keys.begin, queries.begin), std::max(keys.end, queries.end)});
  if (size <= 0 || !seen_whole) return {-1, hand};
  return {sample.begin, size, keys.begin < queries.begin ? 0 : 1};
}

KeyExchange::KeyExchange(const Ring& ring, const Tile& group, const Tile& hand, Tensor own)
    : ring_(ring), group_(group.rounds), hand_(hand), own_(own), scratch_(room_for_hands(ring)) {
  for (Tensor& inbox : inboxes_) inbox = scratch_.take("ring.keys", own.columns());
  start(1);
}

KeyExchange::Keys KeyExchange::receive(int64_t hop) {
  ring_.pass().device.network().wait(ticket_);
  start(hop + 1);
  return {coming(hop), inbox(hop)};
}

Hand KeyExchange::coming(int64_t hop) const {
  return ring_.seen({ring_.members().index, group_}, {ring_.members().onward(-hop), hand_.rounds});
}

Hand KeyExchange::going(int64_t hop) const {
  return ring_.seen({ring_.members().onward(hop), group_}, {ring_.members().index, hand_.rounds});
}

Tensor KeyExchange::rows_of(Tensor matrix, Hand part) const {
  const Span held = ring_.held(part);
  return matrix.slice(held.empty() ? Span{} : held.shifted(-hand_.held.begin));
}

void KeyExchange::start(int64_t hop) {
  const Group& members = ring_.members();
  if (hop == members.size) return;
  Exchange exchange;
  exchange.send(members.rank_of(members.onward(hop)), rows_of(own_, going(hop)));
  exchange.receive(members.rank_of(members.onward(-hop)), inbox(hop));
  ticket_ = ring_.pass().device.network().start(exchange);
}

Tensor KeyExchange::inbox(int64_t hop) const {
  return inboxes_.at(hop % 2).first(ring_.held(coming(hop)).size());
}

GradientReturn::GradientReturn(const Ring& ring, const KeyExchange& key_exchange, Tensor own)
    : ring_(ring), key_exchange_(key_exchange), own_(own), scratch_(room_for_hands(ring)) {
  for (Tensor& outbox : outboxes_) outbox = scratch_.take_wide("ring.d_keys", own.columns());
  inbox_ = scratch_.take_wide("ring.returned", own.columns());
}

Tensor GradientReturn::begin(int64_t hop) const {
  const Tensor gradients = outbox(hop);
  if (!gradients.empty()) ring_.pass().kernels().fill(gradients, 0);
  return gradients;
}

void GradientReturn::send(int64_t hop) {
  settle();
  const Group& members = ring_.members();
  awaited_ = key_exchange_.rows_of(own_, key_exchange_.going(hop));
  Exchange exchange;
  exchange.send(members.rank_of(members.onward(-hop)), outbox(hop));
  exchange.receive(members.rank_of(members.onward(hop)), inbox_.first(awaited_.rows()));
  ticket_ = ring_.pass().device.network().start(exchange);
}

void GradientReturn::settle() {
  ring_.pass().device.network().wait(ticket_);
  const Tensor sums = std::exchange(awaited_, {});
  if (!sums.empty()) ring_.pass().kernels().add(sums, inbox_.first(sums.rows()));
}

Tensor GradientReturn::outbox(int64_t hop) const {
  return outboxes_.at(hop % 2).first(ring_.held(key_exchange_.coming(hop)).size());
}

}  // namespace longtune
