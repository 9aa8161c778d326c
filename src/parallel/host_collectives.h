#pragma once

#include <functional>
#include <span>
#include <type_traits>
#include <vector>

#include "backend/network.h"

namespace longtune {

// Another rank's action has failed, and that rank throws the cause. All ranks have made the same
// calls so far, so they can still communicate.
class FailedElsewhere : public BrokenLink {
 public:
  FailedElsewhere() : BrokenLink("Another rank has failed.") {}
};

// Collectives on host memory. All ranks must make the same calls, and each call blocks. The leader
// is rank 0.
class HostCollectives {
 public:
  explicit HostCollectives(Network& network) : network_(&network) {}

  const Rank& rank() const { return network_->rank(); }
  bool leads() const { return rank().index == 0; }

  // An all-gather: every rank's value, in the order of the ranks.
  template <typename Value>
  std::vector<Value> share(const Value& own) const {
    std::vector<Value> all(static_cast<size_t>(rank().count), own);
    share_rows(bytes_of(all));
    return all;
  }

  // The same for several values. Every rank gives equally many.
  template <typename Value>
  std::vector<Value> share_all(const std::vector<Value>& own) const {
    std::vector<Value> all;
    for (int64_t copy = 0; copy < rank().count; ++copy)
      all.insert(all.end(), own.begin(), own.end());
    share_rows(bytes_of(all).reshaped(rank().count, std::ssize(own) * sizeof(Value)));
    return all;
  }

  // Replaces the values by their sums over all ranks, with the same bits on each.
  void sum(std::span<double> values) const;

  // Gives every rank the leader's values.
  template <typename Values>
  void broadcast(Values& values) const {
    values.resize(share(values.size()).front());
    broadcast_bytes(bytes_of(values));
  }

  bool any(bool own) const;
  void meet() const { any(false); }
  // Once all ranks have arrived, the leader runs the action and the others wait for it. If it
  // fails, all ranks throw.
  void lead(const std::function<void()>& action) const;
  // All ranks run the action, one host after another. If it fails on any, all ranks throw.
  void host_by_host(const std::function<void()>& action) const;

 private:
  template <typename Values>
  static Tensor bytes_of(Values& values) {
    using Value = typename Values::value_type;
    static_assert(std::is_trivially_copyable_v<Value>);
    return Tensor::on_host(values.data(), DType::byte, std::ssize(values), sizeof(Value));
  }

  void act_if(bool acts, const std::function<void()>& action) const;
  void share_rows(Tensor all) const;
  void broadcast_bytes(Tensor bytes) const;

  Network* network_;
};

}  // namespace longtune
