#include "parallel/group.h"

namespace longtune {
namespace {

Group group_around(int64_t rank, int64_t size, int64_t stride) {
  const int64_t index = rank / stride % size;
  return {size, index, rank - index * stride, stride};
}

}  // namespace

Groups::Groups(Mesh mesh, int64_t rank)
    : data(group_around(rank, mesh.data, mesh.devices() / mesh.data)),
      context(group_around(rank, mesh.context, mesh.pipeline * mesh.tensor)),
      tensor(group_around(rank, mesh.tensor, 1)),
      pipeline(group_around(rank, mesh.pipeline, mesh.tensor)),
      shards(group_around(rank, mesh.data * mesh.context, mesh.pipeline * mesh.tensor)) {}

// Each member sums one slice in float32, and sends the result to all the others.
void sum_over(Device& device, const Group& group, Tensor values, int64_t capacity) {
  if (group.alone()) return;
  constexpr int64_t granule = 8;  // keeps every slice aligned for vector loads
  const auto slice_of = [&](int64_t member) {
    return values.flat().slice_columns(Span{0, values.size()}.share(member, group.size, granule));
  };
  const Tensor own = slice_of(group.index);
  const int64_t room = round_up(divide_up(capacity, group.size), granule);
  Scope scope{device.arena(Space::device)};
  const auto take = [&](std::string_view name, DType dtype, int64_t rows) {
    return scope.take(name, dtype, rows, room).slice_columns({0, own.size()});
  };
  const Tensor inbox = take("sum.inbox", values.dtype(), group.size - 1);
  const Tensor sum = take("sum.total", DType::float32, 1);

  Exchange addends;
  Exchange sums;
  for (int64_t hop = 1; hop < group.size; ++hop) {
    const int64_t member = group.onward(hop);
    addends.send(group.rank_of(member), slice_of(member));
    addends.receive(group.rank_of(member), inbox.slice({hop - 1, hop}));
    sums.send(group.rank_of(member), own);
    sums.receive(group.rank_of(member), slice_of(member));
  }
  device.network().run(addends);
  if (!own.empty()) {
    device.kernels().convert(sum, own);
    for (int64_t row = 0; row < inbox.rows(); ++row) {
      device.kernels().add(sum, inbox.slice({row, row + 1}));
    }
    device.kernels().convert(own, sum);
  }
  device.network().run(sums);
}

}  // namespace longtune
