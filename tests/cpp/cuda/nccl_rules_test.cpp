// The real network over a c10d back end that keeps NCCL's rules.

#include <gtest/gtest.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "backend/cpu/cpu_backend.h"
#include "backend/torch/torch_network.h"
#include "engine/threads.h"
#include "engine/tiny.h"

namespace longtune {
namespace {

// Transfers wait in one stream. They run one batch after another, and only when they must.
class StrictNccl final : public c10d::Backend {
 public:
  StrictNccl(Wires& wires, Rank rank, bool coalesces)
      : c10d::Backend(static_cast<int>(rank.index), static_cast<int>(rank.count)),
        wires_(wires),
        coalesces_(coalesces) {}

  bool supportsCoalescing() const override { return coalesces_; }
  void startCoalescing() override { batch_.emplace(); }
  c10::intrusive_ptr<c10d::Work> endCoalescing() override {
    return enqueue(*std::exchange(batch_, std::nullopt));
  }

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int peer,
                                      int /*tag*/) override {
    return post(&Exchange::sends, tensors, peer);
  }
  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& tensors, int peer,
                                      int /*tag*/) override {
    return post(&Exchange::receives, tensors, peer);
  }

 private:
  class Queued final : public c10d::Work {
   public:
    Queued(StrictNccl& backend, size_t batches) : backend_(backend), batches_(batches) {}

    bool wait(std::chrono::milliseconds /*timeout*/) override {
      while (backend_.done_ < batches_) {
        backend_.wires_.carry(backend_.getRank(), backend_.stream_[backend_.done_++]);
      }
      return true;
    }

   private:
    StrictNccl& backend_;
    size_t batches_;
  };

  c10::intrusive_ptr<c10d::Work> enqueue(const Exchange& batch) {
    TORCH_CHECK(!batch.empty(), "an empty batch has no device");
    stream_.push_back(batch);
    return c10::make_intrusive<Queued>(*this, stream_.size());
  }

  c10::intrusive_ptr<c10d::Work> post(std::vector<Exchange::Transfer> Exchange::*list,
                                      const std::vector<at::Tensor>& tensors, int peer) {
    TORCH_CHECK(tensors.size() == 1 && tensors[0].is_contiguous() && peer != getRank());
    Exchange alone;
    ((batch_ ? *batch_ : alone).*list)
        .push_back({peer, Tensor::on_host(tensors[0].data_ptr(), DType::byte, 1,
                                          static_cast<int64_t>(tensors[0].nbytes()))});
    return batch_ ? nullptr : enqueue(alone);
  }

  Wires& wires_;
  bool coalesces_;
  std::optional<Exchange> batch_;
  std::vector<Exchange> stream_;
  size_t done_ = 0;
};

std::unique_ptr<Network> network_over(Wires& wires, Rank rank, bool coalesces = true) {
  static std::atomic<int> groups = 0;
  const std::string name = "strict " + std::to_string(++groups);
  const auto group = c10::make_intrusive<c10d::ProcessGroup>(rank.index, rank.count);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::CUSTOM,
                    c10::make_intrusive<StrictNccl>(wires, rank, coalesces));
  c10d::register_process_group(name, group);
  std::unique_ptr<Network> network = make_torch_network(name, rank);
  c10d::unregister_process_group(name);
  return network;
}

TEST(NcclRules, HoldThroughWholeStepsOnEveryAxis) {
  const Architecture model = tiny_model({});
  const Batch batch{{70, 3, 9, 41, 2}, model.config.vocabulary};
  const Job job{.model = model,
                .workload = {.step_tokens = batch.tokens()},
                .optimizer = OptimizerKind::sgd,
                .seed = 7};
  const Outcome alone = train(*make_cpu_backend(1), job, {128, 128}, batch);
  for (const Mesh mesh : {Mesh{1, 7, 1}, Mesh{3, 1, 1}, Mesh{1, 1, 2}, Mesh{2, 3, 2}}) {
    Wires wires;
    const Layout layout{6, 70, Keep::attention, {}, mesh};
    expect_parity(on_mesh(mesh,
                          [&](Rank rank) {
                            return train(*make_cpu_backend(1), job, layout, batch, {},
                                         *network_over(wires, rank));
                          }),
                  alone);
  }
}

TEST(NcclRules, MakeARingHangThatIsNotOneBatch) {
  Wires wires{std::chrono::milliseconds{200}};
  const auto swap_values = [&](Rank rank) {
    std::array<int32_t, 2> values{};
    Exchange exchange;
    exchange.send(1 - rank.index, Tensor::on_host(&values.front(), DType::int32, 1, 1));
    exchange.receive(1 - rank.index, Tensor::on_host(&values.back(), DType::int32, 1, 1));
    network_over(wires, rank, false)->run(exchange);
  };
  EXPECT_THROW(on_threads(2, swap_values), BrokenLink);
}

}  // namespace
}  // namespace longtune
