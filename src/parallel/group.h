#pragma once

#include <functional>

#include "backend/device.h"
#include "core/layout.h"

namespace longtune {

// The ranks that share some work with this one. Its members count from 0.
struct Group {
  int64_t size = 1;
  int64_t index = 0;  // of this rank
  int64_t first_rank = 0;
  int64_t stride = 1;

  bool alone() const { return size == 1; }
  int64_t rank_of(int64_t member) const { return first_rank + member * stride; }
  // The member that is so many places ahead of this one (behind, if negative), wrapping around.
  int64_t onward(int64_t places) const { return (index + size + places) % size; }
};

// A rank's groups in a mesh. Tensor-parallel ranks are neighbours, since they exchange the most.
struct Groups {
  Groups(Mesh mesh, int64_t rank);

  Group data;
  Group context;
  Group tensor;
  Group pipeline;
  Group shards;  // data and context together: those that compute with the same weights
};

// A contiguous tensor that is divided among a group's members, and goes round them in a ring: each
// sends only to the next. So a link between sockets or hosts carries every slice at most once.
struct RingSlices {
  Device& device;
  const Group& group;
  std::function<Tensor(int64_t member)> slice_of;  // none is longer than the one before
  bool blocking = false;                           // as in an Exchange

  // An all-gather: every member gets each slice from the member whose slice it is.
  [[nodiscard]] Ticket start_gather() const;
  // A reduce-scatter: a member's own slice becomes the sum of all members', which are added in the
  // ring's order. Its other slices are spoilt. The inbox is one row with room for any slice.
  [[nodiscard]] Ticket start_sum(Tensor inbox) const;
};

// An all-gather in one exchange, in which each member sends its part straight to all others. The
// parts are contiguous, and any may be empty.
void gather_directly(Device& device, const Group& group,
                     const std::function<Tensor(int64_t member)>& part_of);

// An all-reduce: replaces a contiguous tensor by its sum over the group, with the same bits on
// every member. It always takes scratch for `capacity` values, even if there are fewer.
void sum_over(Device& device, const Group& group, Tensor values, int64_t capacity);

// The same for the maximum of wide values, whose number is a multiple of the group's size.
void max_over(Device& device, const Group& group, Tensor values);

}  // namespace longtune
