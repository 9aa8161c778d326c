#include "train/optimizer.h"

namespace longtune {

BankOptimizer::BankOptimizer(Device& device, WeightBank& bank, OptimizerKind optimizer,
                             const Group& tensor_ranks, HostStep* host)
    : device_(device),
      bank_(bank),
      tensor_ranks_(tensor_ranks),
      host_(host),
      mean_(device, bank.optimizer_spec("mean", moments_kept_by(optimizer) > 1)),
      square_(device, bank.optimizer_spec("square", moments_kept_by(optimizer) > 0)) {
  for (int64_t stage = 0; stage < std::ssize(bank.stages()); ++stage) {
    if (bank.kind_of(stage) == stage) chunks_[stage] = chunks_of(stage);
  }
}

std::vector<BankOptimizer::Chunk> BankOptimizer::chunks_of(int64_t stage) const {
  // Neighbouring weights that are treated alike are joined, with their padding.
  std::vector<Chunk> runs;
  for (const Weight& weight : bank_.stages()[stage].weights()) {
    if (!weight.trained) continue;
    const bool split = weight.is_split() || tensor_ranks_.alone();
    if (runs.empty() || runs.back().decays != weight.decays() || runs.back().split != split) {
      runs.push_back({.values = weight.room,
                      .decays = weight.decays(),
                      .split = split,
                      .on_host = host_ != nullptr && !bank_.is_resident(stage)});
    }
    runs.back().values.end = weight.room.end;
  }
  // Plain kernels make copies of their tensors, and the all-reduce goes through a small buffer.
  std::vector<Chunk> chunks;
  for (const Chunk& run : runs) {
    const Span own = run.values.overlap(bank_.trained_sharding().own(stage));
    const bool is_cut = !run.split || device_.backend().traits().plain_row_kernels;
    for (const Span part : Parts{own, is_cut ? chunk_values : own.size()})
      chunks.emplace_back(run).values = part;
  }
  return chunks;
}

template <typename Body>
void BankOptimizer::each_chunk(Body body) {
  const Span stages{0, std::ssize(bank_.stages())};
  const auto kind = [&](int64_t stage) { return bank_.kind_of(stage); };
  const auto rows = [&](int64_t stage, size_t index) {
    if (stage == stages.end || index >= chunks_.at(kind(stage)).size()) return Span{};
    return bank_.trained_sharding().rows(stage, chunks_.at(kind(stage))[index].values);
  };
  device_.repeat_scattered(stages, kind, [&](int64_t stage) {
    const std::vector<Chunk>& chunks = chunks_.at(kind(stage));
    for (size_t index = 0; index < chunks.size(); ++index) {
      const Span next = index + 1 < chunks.size() ? rows(stage, index + 1) : rows(stage + 1, 0);
      body(Piece{.rows = rows(stage, index), .next = next}, chunks[index]);
    }
  });
}

void BankOptimizer::clear_moments() {
  each_chunk([&](Piece piece, const Chunk& chunk) {
    for (Store* moment : {&mean_, &square_}) {
      if (moment->empty()) continue;
      if (!chunk.on_host) {
        device_.kernels().fill(moment->at_home(piece.rows).flat(), 0);
        continue;
      }
      for (const Span rows : Parts{piece.rows, chunk_values})
        host_->clear(moment->at_home(rows).flat());
    }
  });
  if (host_ != nullptr) host_->join();
}

void BankOptimizer::clear_gradients() {
  Store& gradients = bank_.gradients();
  each_chunk([&](Piece piece, const Chunk& /*chunk*/) {
    device_.kernels().fill(Lease{gradients.acquire(piece, Access::write)}.flat(), 0);
  });
}

void BankOptimizer::complete_gradients(Tensor total) {
  Store& store = bank_.gradients();
  const int64_t capacity = std::min(bank_.trained_sharding().longest_shard(), chunk_values);
  // This shard may have nothing to sum. It takes the buffer anyway, as one plan serves all ranks.
  sum_over(device_, tensor_ranks_, {Space::device, 0, store.dtype(), 0, 0}, capacity);
  each_chunk([&](Piece piece, const Chunk& chunk) {
    const Lease gradients = store.acquire(piece, chunk.split ? Access::read : Access::update);
    if (!chunk.split) sum_over(device_, tensor_ranks_, gradients, capacity);
    if (chunk.split || tensor_ranks_.index == 0)
      device_.kernels().add_squares(total, gradients.flat());
  });
}

void BankOptimizer::apply(const OptimizerStep& update) {
  bank_.forget_gathered();
  each_chunk([&](Piece piece, const Chunk& chunk) {
    OptimizerStep own = update;
    if (!chunk.decays) own.decay = 0;
    if (!chunk.on_host) return apply_on_device(piece, own);
    device_.repeat(Parts{piece.rows, chunk_values}, [&](Span rows) { apply_on_host(rows, own); });
  });
  if (host_ != nullptr) host_->join();
}

void BankOptimizer::apply_on_device(Piece piece, const OptimizerStep& update) {
  const Lease masters = bank_.masters().acquire(piece, Access::update);
  device_.kernels().optimize(masters.flat(),
                             {Lease{mean_.acquire(piece, Access::update)}.flat(),
                              Lease{square_.acquire(piece, Access::update)}.flat()},
                             Lease{bank_.gradients().acquire(piece, Access::read)}.flat(), update);
  if (!bank_.has_masters()) return;
  device_.kernels().convert(Lease{bank_.trained().acquire(piece, Access::write)}.flat(),
                            masters.flat());
}

void BankOptimizer::apply_on_host(Span rows, const OptimizerStep& update) {
  const auto in = [&](Store& store) {
    return store.empty() ? Tensor{} : store.at_home(rows).flat();
  };
  host_->apply({in(bank_.masters()),
                {in(mean_), in(square_)},
                in(bank_.gradients()),
                bank_.has_masters() ? in(bank_.trained()) : Tensor{}},
               update);
}

Optimizer::Optimizer(ModelWeights& weights, const Job& job, const Layout& layout)
    : weights_(weights) {
  Device& device = weights.device();
  if (layout.homes.optimizer != Home::device) {
    int64_t largest = 0;
    for (WeightBank* bank : weights.banks()) {
      largest = std::max(largest, bank->trained_sharding().longest_shard());
    }
    host_step_.emplace(device, job.precision, std::min(largest, chunk_values), job.host_threads);
  }
  const Groups groups{layout.mesh, device.network().rank().index};
  for (WeightBank* bank : weights.banks()) {
    bank->take_masters();
    banks_.emplace_back(device, *bank, job.optimizer, groups.tensor,
                        host_step_ ? &*host_step_ : nullptr);
  }
}

Optimizer::~Optimizer() {
  for (BankOptimizer& optimizer : banks_) optimizer.bank().drop_masters();
}

void Optimizer::clear_moments() {
  for (BankOptimizer& bank : banks_) bank.clear_moments();
}

void Optimizer::clear_gradients() {
  for (BankOptimizer& bank : banks_) bank.clear_gradients();
}

void Optimizer::complete_gradients(Tensor total) {
  for (BankOptimizer& bank : banks_) bank.complete_gradients(total);
}

void Optimizer::apply(const OptimizerStep& update) {
  for (BankOptimizer& bank : banks_) bank.apply(update);
}

}  // namespace longtune
