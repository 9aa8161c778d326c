#include "engine/threads.h"

#include <cstring>
#include <future>

namespace longtune {

void Wires::carry(int64_t rank, const Exchange& exchange) {
  std::unique_lock lock{mutex_};
  const auto give_up = [&](const char* cause) {
    for (const Exchange::Transfer& send : exchange.sends) offered_[{rank, send.peer}].clear();
    throw std::runtime_error{cause};
  };
  const auto await = [&](auto condition) {
    changed_.notify_all();
    if (!changed_.wait_for(lock, patience_, condition)) give_up("a transfer found no partner");
  };
  for (const Exchange::Transfer& send : exchange.sends) {
    offered_[{rank, send.peer}].push_back(send.tensor);
  }
  for (const Exchange::Transfer& receive : exchange.receives) {
    std::deque<Tensor>& offers = offered_[{receive.peer, rank}];
    await([&] { return !offers.empty(); });
    if (offers.front().bytes() != receive.tensor.bytes()) give_up("a transfer's ends differ");
    std::memcpy(receive.tensor.data(), offers.front().data(), receive.tensor.bytes());
    offers.pop_front();
  }
  for (const Exchange::Transfer& send : exchange.sends) {
    await([&] { return offered_[{rank, send.peer}].empty(); });
  }
  changed_.notify_all();
}

void on_threads(int64_t ranks, const std::function<void(Rank)>& body) {
  std::vector<std::future<void>> running;
  running.reserve(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    running.push_back(std::async(std::launch::async, body, Rank{rank, ranks, rank, ranks}));
  }
  for (std::future<void>& rank : running) rank.get();
}

}  // namespace longtune
