#include "parallel/host_collectives.h"

#include <algorithm>
#include <exception>
#include <set>

namespace longtune {

// Rows go through the leader, so that the number of messages is linear in the number of ranks.
void HostCollectives::share_rows(Tensor all) const {
  Exchange rows;
  for (int64_t other = 1; other < rank().count; ++other) {
    if (leads()) rows.receive(other, all.slice({other, other + 1}));
    if (other == rank().index) rows.send(0, all.slice({other, other + 1}));
  }
  network_->run(rows);
  broadcast_bytes(all);
}

void HostCollectives::broadcast_bytes(Tensor bytes) const {
  Exchange copies;
  for (int64_t other = 1; other < rank().count; ++other) {
    if (leads()) copies.send(other, bytes);
    if (other == rank().index) copies.receive(0, bytes);
  }
  network_->run(copies);
}

// The values go a piece at a time, so that the leader needs little memory for what it receives.
void HostCollectives::sum(std::span<double> values) const {
  constexpr size_t piece_values = 1 << 18;
  const auto view = [](std::span<double> some) {
    return Tensor::on_host(some.data(), DType::byte, 1, static_cast<int64_t>(some.size_bytes()));
  };
  for (size_t first = 0; first < values.size() && rank().count > 1; first += piece_values) {
    const std::span piece = values.subspan(first, std::min(piece_values, values.size() - first));
    if (!leads()) network_->run({.sends = {{0, view(piece)}}});
    for (int64_t other = 1; other < rank().count && leads(); ++other) {
      std::vector<double> addends(piece.size());
      network_->run({.receives = {{other, view(addends)}}});
      std::ranges::transform(piece, addends, piece.begin(), std::plus<>{});
    }
    broadcast_bytes(view(piece));
  }
}

bool HostCollectives::any(bool own) const { return std::ranges::max(share(own ? 1 : 0)) == 1; }

void HostCollectives::act_if(bool acts, const std::function<void()>& action) const {
  std::exception_ptr failure;
  try {
    if (acts) action();
  } catch (const std::runtime_error&) {
    failure = std::current_exception();
  }
  if (!any(failure != nullptr)) return;
  if (failure) std::rethrow_exception(failure);
  throw FailedElsewhere{};
}

void HostCollectives::lead(const std::function<void()>& action) const {
  meet();
  act_if(leads(), action);
}

void HostCollectives::host_by_host(const std::function<void()>& action) const {
  const int64_t own_host = rank().index - rank().local_index;
  const std::vector<int64_t> hosts = share(own_host);
  for (const int64_t host : std::set<int64_t>{hosts.begin(), hosts.end()}) {
    act_if(host == own_host, action);
  }
}

}  // namespace longtune
