#include "parallel/ring.h"

namespace longtune {
namespace {

// Scratch for another rank's chunk of keys. A ring of one needs none.
Scratch room_for_chunks(const Ring& ring) {
  const int64_t tokens = ring.members().alone() ? 0 : ring.pass().layout.key_chunk_tokens();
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

void Ring::each_key_chunk(const Tile& group, const std::function<void(const Tile&)>& body) const {
  const Span chunks = chunks_seen_by(group.rounds);
  const Span queries = zigzag_.tokens(group.rounds);
  const auto kind = [&](int64_t chunk) { return chunk_kind(queries, chunk); };
  pass_.device.repeat(chunks, kind, [&](int64_t chunk) {
    pass_.between_tiles();
    Span next{chunk + 1, chunks.end};
    if (next.empty()) {
      next = chunks_seen_by(group.rounds.shifted(group.rounds.size()).overlap(zigzag_.rounds()));
    }
    body(pass_.tile(rounds_of({chunk, chunk + 1}), rounds_of(next.part(0, 1))));
  });
}

std::optional<Block> Ring::lone_block(Span rounds) const {
  if (!members().alone() || rounds.size() != 1) return {};
  const Span tile = zigzag_.tokens(rounds);
  if (mask_.seen_by(tile) != tile) return {};
  Block block = mask_.blocks_between(tile, tile).front();
  block.queries = block.keys = tile.shifted(-tile.begin);
  return block;
}

KeyTiles Ring::seen(RankTiles queries, RankTiles keys) const {
  const auto hull = [](Span a, Span b) {
    return a.empty() ? b : Span{std::min(a.begin, b.begin), std::max(a.end, b.end)};
  };
  const Span all = held(keys);
  KeyTiles found{{keys.rank, {}}, {}};
  for (int64_t query = queries.rounds.begin; query < queries.rounds.end; ++query) {
    const Span visible = mask_.seen_by(zigzag_.tile(queries.rank, query));
    for (const Span round : Parts{keys.rounds, 1}) {
      const Span tile = zigzag_.tile(keys.rank, round.begin);
      const Span tokens = visible.overlap(tile);
      if (tokens.empty()) continue;
      found.rounds = hull(found.rounds, round);
      found.held = hull(found.held, tokens.shifted(held({keys.rank, round}).begin - tile.begin));
    }
    if (found.held == all) break;
  }
  return found;
}

void Ring::each_block(RankTiles queries, KeyTiles keys,
                      const std::function<void(const Block&)>& body) const {
  int64_t keys_before = held(keys).begin - keys.held.begin;
  for (int64_t key = keys.rounds.begin; key < keys.rounds.end; ++key) {
    const Span key_tile = zigzag_.tile(keys.rank, key);
    int64_t queries_before = 0;
    for (int64_t query = queries.rounds.begin; query < queries.rounds.end; ++query) {
      const Span query_tile = zigzag_.tile(queries.rank, query);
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

Span Ring::chunks_seen_by(Span rounds) const {
  const Span keys = rounds.empty() ? Span{} : mask_.seen_by(zigzag_.tokens(rounds));
  if (keys.empty()) return {};
  const int64_t size = pass_.layout.key_chunk_tiles();
  return {zigzag_.round_of(keys.begin) / size, zigzag_.round_of(keys.end - 1) / size + 1};
}

Span Ring::rounds_of(Span chunks) const {
  return {chunks.begin * pass_.layout.key_chunk_tiles(),
          chunks.end * pass_.layout.key_chunk_tiles()};
}

bool Ring::within_window(Span tokens) const {
  return tokens.size() <= mask_.reach.window.value_or(tokens.size());
}

// Within one sample, the work of full groups grows evenly until the window limits it. Once the
// window slides, all groups do the same work.
Ring::WorkKind Ring::group_kind(int64_t group) const {
  const Span rounds = group_rounds(group);
  const Span queries = zigzag_.tokens(rounds);
  const int64_t size = zigzag_.common_size(rounds);
  const WorkKind irregular{.index = group};
  if (size <= 0 || rounds.size() < pass_.layout.group_tiles()) return irregular;
  const Span sample = mask_.sample_around(queries.begin);
  if (!sample.holds(queries) || lone_block(rounds)) return irregular;
  if (within_window({sample.begin, mask_.reach.bidirectional ? sample.end : queries.end})) {
    return {WorkKind::Pattern::growing, sample.begin, size};
  }
  const Span near = rounds_of(chunks_seen_by(rounds));
  const Span keys = zigzag_.tokens(near);
  const bool slides = keys.begin > sample.begin && keys.end < sample.end;
  if (!slides || zigzag_.common_size(near) != size) return irregular;
  return {WorkKind::Pattern::sliding, sample.begin, size};
}

// Chunks on one side of the queries do the same work if all the queries see all their keys.
Ring::WorkKind Ring::chunk_kind(Span queries, int64_t chunk) const {
  const Span rounds = rounds_of({chunk, chunk + 1});
  const Span keys = zigzag_.tokens(rounds);
  const Span sample = mask_.sample_around(keys.begin);
  const int64_t size = zigzag_.common_size(rounds);
  const bool seen_whole =
      sample.holds(keys) && keys.overlap(queries).empty() &&
      within_window({std::min(keys.begin, queries.begin), std::max(keys.end, queries.end)});
  if (size <= 0 || !seen_whole) return {.index = chunk};
  using enum WorkKind::Pattern;
  return {keys.begin < queries.begin ? before_queries : after_queries, sample.begin, size};
}

KeyExchange::KeyExchange(const Ring& ring, const Tile& group, const Tile& chunk, Tensor own)
    : ring_(ring), group_(group.rounds), chunk_(chunk), own_(own), scratch_(room_for_chunks(ring)) {
  for (Tensor& inbox : inboxes_) inbox = scratch_.take("ring.keys", own.columns());
  start(1);
}

KeyExchange::Keys KeyExchange::receive(int64_t hop) {
  ring_.pass().device.network().wait(ticket_);
  start(hop + 1);
  return {coming(hop), inbox(hop)};
}

KeyTiles KeyExchange::coming(int64_t hop) const {
  return ring_.seen({ring_.members().index, group_}, {ring_.members().onward(-hop), chunk_.rounds});
}

KeyTiles KeyExchange::going(int64_t hop) const {
  return ring_.seen({ring_.members().onward(hop), group_}, {ring_.members().index, chunk_.rounds});
}

Tensor KeyExchange::rows_of(Tensor matrix, KeyTiles part) const {
  return matrix.slice(part.held.empty() ? Span{} : part.held.shifted(-chunk_.held.begin));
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
  return inboxes_.at(hop % 2).first(coming(hop).held.size());
}

GradientReturn::GradientReturn(const Ring& ring, const KeyExchange& key_exchange, Tensor own)
    : ring_(ring), key_exchange_(key_exchange), own_(own), scratch_(room_for_chunks(ring)) {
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
  return outboxes_.at(hop % 2).first(key_exchange_.coming(hop).held.size());
}

}  // namespace longtune
