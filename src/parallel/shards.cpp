#include "parallel/shards.h"

namespace longtune {
namespace {

// Kernels do not take bytes, but converting float32 to float32 copies any bits unchanged.
Tensor as_words(Tensor shard) {
  return (shard.dtype() == DType::byte ? shard.bytes_as(DType::float32) : shard).flat();
}

}  // namespace

Sharding::Sharding(Group group, const std::vector<int64_t>& stage_lengths, int64_t alignment)
    : group_(group) {
  for (const int64_t length : stage_lengths) {
    const int64_t shard = round_up(divide_up(length, group.size), alignment);
    starts_.push_back(starts_.back() + shard);
    longest_shard_ = std::max(longest_shard_, shard);
  }
}

Shards::Shards(Device& device, const Sharding& sharding, const Spec& spec)
    : device_(device),
      sharding_(sharding),
      own_(device, {.name = spec.name,
                    .part = spec.part,
                    .home = spec.home,
                    .dtype = spec.dtype,
                    .rows = sharding.stored_rows(),
                    .columns = 1,
                    .piece_rows = sharding.longest_shard(),
                    .slots = spec.slots,
                    .resident_rows = sharding.rows_of_last(spec.resident_stages)}) {
  if (sharding.group().alone() || own_.empty()) return;
  wholes_.resize(static_cast<size_t>(spec.slots));
  for (Tensor& whole : wholes_) {
    whole = device.arena(Space::device)
                .take(Part::transfers, spec.name, spec.dtype,
                      sharding.group().size * sharding.longest_shard(), 1);
  }
}

// A rehearsal skips stages, so it does not prefetch. It counts a stage's traffic when that is
// acquired.
PendingLease GatheredShards::acquire(Stage stage) {
  if (wholes_.empty()) return own_.acquire(sharding_.piece(stage), Access::read);
  if (!device_.holds_data()) forget_gathered();
  gather(stage);
  const size_t slot = slot_of(stage.index);
  if (stage.next && slot_of(*stage.next) != slot && device_.holds_data()) {
    const int64_t after = 2 * *stage.next - stage.index;
    const bool exists = after >= 0 && after < sharding_.stages();
    gather({*stage.next, exists ? std::optional{after} : std::nullopt});
  }
  device_.network().wait(contents_[slot].ticket);
  return PendingLease{wholes_[slot]};
}

void GatheredShards::forget_gathered() {
  for (Content& content : contents_) content.stage.reset();
}

void GatheredShards::gather(Stage stage) {
  Content& content = contents_[slot_of(stage.index)];
  if (content.stage == stage.index) return;
  device_.network().wait(content.ticket);
  const Tensor whole = wholes_[slot_of(stage.index)];
  const Tensor own = whole.slice(sharding_.own(stage.index));
  device_.kernels().convert(as_words(own),
                            as_words(Lease{own_.acquire(sharding_.piece(stage), Access::read)}));

  const Group& group = sharding_.group();
  Exchange exchange{.blocking = wholes_.size() == 1};
  for (int64_t hop = 1; hop < group.size; ++hop) {
    const int64_t member = group.onward(hop);
    exchange.send(group.rank_of(member), own);
    exchange.receive(group.rank_of(member), whole.slice(sharding_.shard(stage.index, member)));
  }
  content = {stage.index, device_.network().start(exchange)};
}

// With one slot no transfer can overlap computation, so a stage is sent in parts through a small
// inbox.
SummedShards::SummedShards(Device& device, const Sharding& sharding, const Spec& spec)
    : Shards(device, sharding, spec) {
  if (wholes_.empty()) return;
  constexpr int64_t small_inbox_values = 1 << 24;
  const int64_t others = sharding.group().size - 1;
  int64_t part = sharding.longest_shard();
  if (spec.slots == 1) part = std::min(part, round_up(small_inbox_values / others, aligned_values));
  inbox_ = device.arena(Space::device).take(Part::transfers, spec.name, spec.dtype, others, part);
}

PendingLease SummedShards::acquire(Stage stage) {
  if (wholes_.empty()) return own_.acquire(sharding_.piece(stage), Access::update);
  const size_t slot = slot_of(stage.index);
  if (on_its_way_ && slot_of(on_its_way_->stage.index) == slot) settle();
  const Tensor whole =
      wholes_[slot].first(sharding_.group().size * sharding_.shard_length(stage.index));
  device_.kernels().fill(whole.flat(), 0);
  lent_ = stage;
  return PendingLease{whole, this, slot};
}

void SummedShards::release(size_t /*slot*/, bool completed) {
  if (!completed) return;
  const Group& group = sharding_.group();
  device_.repeat(Parts{{0, sharding_.shard_length(lent_.index)}, inbox_.columns()}, [&](Span part) {
    settle();
    Delivery delivery{lent_, part};
    Exchange exchange{.blocking = wholes_.size() == 1};
    for (int64_t hop = 1; hop < group.size; ++hop) {
      exchange.send(group.rank_of(group.onward(hop)), addend_for(group.onward(hop), delivery));
      exchange.receive(group.rank_of(group.onward(hop)), arrival(hop, delivery));
    }
    delivery.ticket = device_.network().start(exchange);
    on_its_way_ = delivery;
    if (!device_.holds_data()) settle();  // A rehearsal may skip what comes next.
  });
}

void SummedShards::settle() {
  if (!on_its_way_) return;
  const Delivery delivery = *std::exchange(on_its_way_, std::nullopt);
  Piece piece = sharding_.piece(delivery.stage);
  piece.rows = delivery.part.shifted(piece.rows.begin);
  const Lease sums = own_.acquire(piece, Access::update);
  device_.network().wait(delivery.ticket);
  device_.kernels().add(sums.flat(), addend_for(sharding_.group().index, delivery));
  for (int64_t hop = 1; hop < sharding_.group().size; ++hop) {
    device_.kernels().add(sums.flat(), arrival(hop, delivery));
  }
}

Tensor SummedShards::addend_for(int64_t member, const Delivery& delivery) const {
  return wholes_[slot_of(delivery.stage.index)]
      .slice(sharding_.shard(delivery.stage.index, member))
      .slice(delivery.part)
      .flat();
}

Tensor SummedShards::arrival(int64_t hop, const Delivery& delivery) const {
  return inbox_.slice({hop - 1, hop}).slice_columns({0, delivery.part.size()});
}

}  // namespace longtune
