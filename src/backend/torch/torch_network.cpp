#include "backend/torch/torch_network.h"

#include <deque>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "core/text.h"

namespace longtune {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

// The first line of an NCCL error names only its kind.
std::string cause_in(std::string_view message) {
  constexpr std::string_view mark = "Last error:\n";
  const size_t detail = message.find(mark);
  if (detail == std::string_view::npos) return std::string{first_line(message)};
  return fmt::format("{} {}", first_line(message),
                     first_line(message.substr(detail + mark.size())));
}

// Only sends and receives are used. Gloo's own collectives take a second copy of their tensors, and
// NCCL's would need a communicator, with its memory, for each axis of the mesh.
class TorchNetwork final : public Network {
 public:
  TorchNetwork(c10d::ProcessGroup& group, Rank rank, int card)
      : Network(rank), host_{c10::kCPU, group.getBackend(c10::kCPU)}, device_(host_) {
    for (const c10::Device kind : group.getDeviceTypes()) {
      if (!kind.is_cuda()) continue;
      device_ = {{c10::kCUDA, static_cast<c10::DeviceIndex>(card)}, group.getBackend(c10::kCUDA)};
    }
  }

  Ticket start(const Exchange& exchange) override {
    if (!exchange.empty()) translating_errors([&] { pending_.push_back(post(exchange)); });
    return {done_ + std::ssize(pending_)};
  }

  void wait(Ticket ticket) override {
    while (done_ < ticket.number) {
      const std::vector<Work> works = std::move(pending_.front());
      pending_.pop_front();
      ++done_;
      for (const Work& work : works) translating_errors([&] { work->wait(); });
    }
  }

 private:
  struct Side {
    c10::Device device;
    c10::intrusive_ptr<c10d::Backend> backend;
  };

  template <typename Action>
  void translating_errors(Action action) {
    try {
      action();
    } catch (const std::exception& error) {
      done_ += std::ssize(std::exchange(pending_, {}));
      throw BrokenLink{
          fmt::format("Rank {} cannot reach the others: {}", rank().index, cause_in(error.what()))};
    }
  }

  std::vector<Work> post(const Exchange& exchange) const {
    const Tensor any = (exchange.sends.empty() ? exchange.receives : exchange.sends)[0].tensor;
    const Side& side = any.space() == Space::host ? host_ : device_;
    const auto bytes_of = [&](Tensor tensor) -> std::vector<at::Tensor> {
      return {at::for_blob(tensor.flat().data(), {tensor.bytes()})
                  .options(at::device(side.device).dtype(at::kByte))
                  .target_device(side.device)
                  .make_tensor()};
    };
    // NCCL's sends block until they are received, unless they are in one batch with the receives.
    // There they have no Work of their own.
    const bool batched = side.backend->supportsCoalescing();
    std::vector<Work> works;
    if (batched) side.backend->startCoalescing();
    for (const Exchange::Transfer& receive : exchange.receives) {
      std::vector<at::Tensor> bytes = bytes_of(receive.tensor);
      works.push_back(side.backend->recv(bytes, static_cast<int>(receive.peer), 0));
    }
    for (const Exchange::Transfer& send : exchange.sends) {
      std::vector<at::Tensor> bytes = bytes_of(send.tensor);
      works.push_back(side.backend->send(bytes, static_cast<int>(send.peer), 0));
    }
    if (batched) works = {side.backend->endCoalescing()};
    return works;
  }

  Side host_;
  Side device_;
  std::deque<std::vector<Work>> pending_;
  int64_t done_ = 0;
};

class TorchSharedStore final : public SharedStore {
 public:
  explicit TorchSharedStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  int64_t add(const std::string& key, int64_t amount) override { return store_->add(key, amount); }

  std::string claim(const std::string& key, const std::string& text) override {
    return store_->compareSet(key, std::string{}, text);
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace

std::unique_ptr<Network> make_torch_network(const std::string& group, Rank rank, int card) {
  return std::make_unique<TorchNetwork>(*c10d::resolve_process_group(group), rank, card);
}

std::unique_ptr<SharedStore> make_torch_shared_store(const std::string& group) {
  return std::make_unique<TorchSharedStore>(
      c10d::resolve_process_group(group)->getStore()->clone());
}

}  // namespace longtune
