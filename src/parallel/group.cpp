#include "parallel/group.h"

namespace longtune {
namespace {

Group group_around(int64_t rank, int64_t size, int64_t stride) {
  const int64_t index = rank / stride % size;
  return {size, index, rank - index * stride, stride};
}

// A member first sends the slice of the member `first_sent` places onward, and then passes on each
// slice that has arrived. `receive(exchange, slice)` says how that arrives.
template <typename Receive>
Ticket go_round(const RingSlices& ring, int64_t first_sent, Receive receive) {
  const Group& group = ring.group;
  const bool even = ring.slice_of(0).size() == ring.slice_of(group.size - 1).size();
  const auto kind = [&](int64_t hop) { return even ? 0 : hop; };
  Ticket ticket;
  ring.device.repeat({0, group.size - 1}, kind, [&](int64_t hop) {
    Exchange exchange{.blocking = ring.blocking, .relays = hop > 0};
    exchange.send(group.rank_of(group.onward(1)), ring.slice_of(group.onward(first_sent - hop)));
    receive(exchange, ring.slice_of(group.onward(first_sent - hop - 1)));
    ticket = ring.device.network().start(exchange);
  });
  return ticket;
}

// Each member gets the addends of its own slice straight from the others, and sums them in float32.
void sum_directly(const RingSlices& slices, Tensor inbox, Tensor sum) {
  const Group& group = slices.group;
  Kernels& kernels = slices.device.kernels();
  const Tensor own = slices.slice_of(group.index);
  Exchange addends;
  for (int64_t hop = 1; hop < group.size; ++hop) {
    const int64_t member = group.onward(hop);
    addends.send(group.rank_of(member), slices.slice_of(member));
    addends.receive(group.rank_of(member), inbox.slice({hop - 1, hop}));
  }
  slices.device.network().run(addends);
  if (own.empty()) return;
  kernels.convert(sum, own);
  for (int64_t row = 0; row < inbox.rows(); ++row) kernels.add(sum, inbox.slice({row, row + 1}));
  kernels.convert(own, sum);
}

}  // namespace

Groups::Groups(Mesh mesh, int64_t rank)
    : data(group_around(rank, mesh.data, mesh.devices() / mesh.data)),
      context(group_around(rank, mesh.context, mesh.pipeline * mesh.tensor)),
      tensor(group_around(rank, mesh.tensor, 1)),
      pipeline(group_around(rank, mesh.pipeline, mesh.tensor)),
      shards(group_around(rank, mesh.data * mesh.context, mesh.pipeline * mesh.tensor)) {}

Ticket RingSlices::start_gather() const {
  return go_round(*this, 0, [&](Exchange& exchange, Tensor slice) {
    exchange.receive(group.rank_of(group.onward(-1)), slice);
  });
}

Ticket RingSlices::start_sum(Tensor inbox) const {
  return go_round(*this, -1, [&](Exchange& exchange, Tensor slice) {
    exchange.receive(group.rank_of(group.onward(-1)), inbox.slice_columns({0, slice.size()}));
    exchange.sum = slice;
  });
}

void gather_directly(Device& device, const Group& group,
                     const std::function<Tensor(int64_t member)>& part_of) {
  if (group.alone()) return;
  Exchange exchange;
  for (int64_t hop = 1; hop < group.size; ++hop) {
    const int64_t member = group.onward(hop);
    exchange.send(group.rank_of(member), part_of(group.index));
    exchange.receive(group.rank_of(member), part_of(member));
  }
  device.network().run(exchange);
}

// A ring takes two exchanges for each other member, where direct sends take two in all. That is
// worth it only if a slice takes longer to send than an exchange takes to start.
void sum_over(Device& device, const Group& group, Tensor values, int64_t capacity) {
  if (group.alone()) return;
  constexpr int64_t granule = 8;  // keeps every slice aligned for vector loads
  constexpr int64_t least_bytes_for_a_ring = 512 << 10;
  const auto slice_of = [&](int64_t member) {
    return values.flat().slice_columns(Span{0, values.size()}.share(member, group.size, granule));
  };
  const RingSlices slices{.device = device, .group = group, .slice_of = slice_of, .blocking = true};
  const int64_t room = round_up(divide_up(capacity, group.size), granule);
  Scope scope{device.arena(Space::device)};
  const Tensor inbox = scope.take("sum.inbox", values.dtype(), group.size - 1, room);
  const Tensor sum = scope.take("sum.total", DType::float32, 1, room);
  const bool is_large = slice_of(0).bytes() >= least_bytes_for_a_ring;
  // On a ring, bfloat16 would be rounded at every hop, so its error would grow with the ranks.
  if (is_large && values.dtype() != DType::bfloat16) {
    device.network().wait(slices.start_sum(inbox.first(1)));
  } else {
    const Span own{0, slice_of(group.index).size()};
    sum_directly(slices, inbox.slice_columns(own), sum.slice_columns(own));
  }
  if (is_large) return device.network().wait(slices.start_gather());
  gather_directly(device, group, slice_of);
}

// Always on a ring, since the ranks that share weights may have no other links.
void max_over(Device& device, const Group& group, Tensor values) {
  if (group.alone()) return;
  const Tensor rows = values.reshaped(group.size, values.size() / group.size);
  const auto slice_of = [&](int64_t member) { return rows.slice({member, member + 1}); };
  Scope scope{device.arena(Space::device)};
  const Tensor inbox = scope.take("max.inbox", values.dtype(), 1, rows.columns());
  device.repeat(Parts{{1, group.size}, 1}, [&](Span hop) {
    Exchange exchange;
    exchange.send(group.rank_of(group.onward(1)), slice_of(group.onward(-hop.begin)));
    exchange.receive(group.rank_of(group.onward(-1)), inbox);
    device.network().run(exchange);
    device.kernels().keep_larger(slice_of(group.onward(-hop.end)), inbox);
  });
  const RingSlices slices{.device = device, .group = group, .slice_of = slice_of, .blocking = true};
  device.network().wait(slices.start_gather());
}

}  // namespace longtune
