#include "train/optimizer.h"

#include <limits>

namespace longtune {
namespace {

// The types and homes of the trained values that the host updates, with the most of them.
TrainedValues largest_stage(ModelWeights& weights, const Job& job, const Homes& homes) {
  int64_t count = 0;
  for (WeightBank* bank : weights.banks())
    count = std::max(count, bank->trained_sharding().longest_shard());
  const auto at = [&](Home home, DType dtype) { return Tensor{home, 0, dtype, 1, count}; };
  const Tensor state = at(homes.optimizer, job.precision.wide);
  const Tensor rounded = at(homes.weights, job.precision.narrow);
  const bool has_masters = rounded.dtype() != state.dtype();
  const Tensor blocks = job.optimizer == OptimizerKind::adamw_8bit ? state : Tensor{};
  return {.masters = has_masters ? state : rounded,
          .mean = moments_kept_by(job.optimizer) > 1 ? state : Tensor{},
          .square = moments_kept_by(job.optimizer) > 0 ? state : Tensor{},
          .gradients = at(homes.gradients, job.precision.wide),
          .weights = has_masters ? rounded : Tensor{},
          .scales = blocks,
          .peaks = blocks};
}

OptimizerStep update_of(const MomentChunk& chunk, OptimizerStep update) {
  if (!chunk.decays) update.decay = 0;
  return update;
}

}  // namespace

BankOptimizer::BankOptimizer(ModelWeights& weights, WeightBank& bank, OptimizerKind optimizer,
                             const Group& tensor_ranks, const Homes& homes)
    : device_(weights.device()),
      bank_(bank),
      tensor_ranks_(tensor_ranks),
      homes_(homes),
      chunks_(find_chunks()),
      moments_(device_, bank, weights.model(), optimizer,
               [&](int64_t stage) { return lay_out_moments(weights.model(), optimizer, stage); }),
      stage_sums_(device_.arena(Space::device)
                      .take(Part::scratch, "stages' sums", bank.masters().dtype(),
                            bank.trained().empty() ? 0 : std::ssize(bank.stages()), 1)) {}

std::map<int64_t, std::vector<BankOptimizer::Chunk>> BankOptimizer::find_chunks() const {
  std::map<int64_t, std::vector<Chunk>> chunks;
  for (int64_t stage = 0; stage < std::ssize(bank_.stages()); ++stage) {
    if (bank_.kind_of(stage) == stage) chunks[stage] = chunks_of(stage);
  }
  return chunks;
}

std::vector<BankOptimizer::Chunk> BankOptimizer::chunks_of(int64_t stage) const {
  // Neighbouring weights that are treated alike are joined, with their padding.
  std::vector<Chunk> runs;
  for (const Weight& weight : bank_.stages()[stage].weights()) {
    if (!weight.trained) continue;
    const bool split = weight.is_split() || tensor_ranks_.alone();
    if (runs.empty() || runs.back().decays != weight.decays() || runs.back().split != split) {
      runs.push_back({.values = weight.room, .decays = weight.decays(), .split = split});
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

StageMoments BankOptimizer::lay_out_moments(const Architecture& model, OptimizerKind optimizer,
                                            int64_t stage) const {
  if (optimizer == OptimizerKind::adamw_8bit)
    return coded_layout_of(model, bank_, stage, device_.backend().traits().plain_row_kernels);
  const Span own = bank_.trained_sharding().own(stage);
  StageMoments layout{.rows = {.wide = own.size()}};
  for (const Chunk& chunk : chunks_.at(bank_.kind_of(stage))) {
    layout.chunks.push_back(
        {.values = chunk.values, .decays = chunk.decays, .row = chunk.values.begin - own.begin});
  }
  return layout;
}

template <typename ChunksIn, typename Body>
void BankOptimizer::each_of(ChunksIn chunks_in, Body body) {
  const Span stages{0, std::ssize(bank_.stages())};
  const auto kind = [&](int64_t stage) { return moments_.kind_of(stage); };
  const auto rows = [&](int64_t stage, size_t index) {
    if (stage == stages.end || index >= chunks_in(stage).size()) return Span{};
    return bank_.trained_sharding().rows(stage, chunks_in(stage)[index].values);
  };
  device_.repeat_scattered(stages, kind, [&](int64_t stage) {
    const auto chunks = chunks_in(stage);
    for (size_t index = 0; index < chunks.size(); ++index) {
      const Span next = index + 1 < chunks.size() ? rows(stage, index + 1) : rows(stage + 1, 0);
      body(stage, Piece{.rows = rows(stage, index), .next = next}, chunks[index]);
    }
  });
}

template <typename Body>
void BankOptimizer::each_chunk(Body body) {
  each_of([&](int64_t stage) { return std::span{chunks_.at(bank_.kind_of(stage))}; }, body);
}

template <typename Body>
void BankOptimizer::each_moment_chunk(Body body) {
  each_of([&](int64_t stage) { return std::span{moments_.chunks_of(stage)}; }, body);
}

Tensor BankOptimizer::values_in(Store& store, int64_t stage, Span values) const {
  return store.at_home(bank_.trained_sharding().rows(stage, values)).flat();
}

TrainedValues BankOptimizer::state_of(int64_t stage, const MomentChunk& chunk) {
  TrainedValues state = moments_.at_home(stage, chunk);
  state.masters = values_in(bank_.masters(), stage, chunk.values);
  if (bank_.has_masters()) state.weights = values_in(bank_.trained(), stage, chunk.values);
  return state;
}

void BankOptimizer::clear_moments_on_device() {
  each_moment_chunk([&](int64_t stage, Piece /*piece*/, const MomentChunk& chunk) {
    if (is_on_host(stage) || chunk.scale_row) return;
    const TrainedValues state = moments_.at_home(stage, chunk);
    for (const Tensor moment : {state.mean, state.square}) {
      if (!moment.empty()) device_.kernels().fill(moment, 0);
    }
  });
}

void BankOptimizer::apply_on_device(const OptimizerStep& update, Tensor maps) {
  each_moment_chunk([&](int64_t stage, Piece piece, const MomentChunk& chunk) {
    if (is_on_host(stage)) return;
    const Lease masters = bank_.masters().acquire(piece, Access::update);
    const Lease gradients = bank_.gradients().acquire(piece, Access::read);
    TrainedValues state = moments_.at_home(stage, chunk);
    state.masters = masters.flat();
    state.gradients = gradients.flat();
    state.optimize(device_.kernels(), maps, update_of(chunk, update));
    if (!bank_.has_masters()) return;
    device_.kernels().convert(Lease{bank_.trained().acquire(piece, Access::write)}.flat(),
                              masters.flat());
  });
}

void BankOptimizer::clear_moments_on_host(int64_t stage, HostStep& host) {
  if (!is_on_host(stage)) return;
  for (const MomentChunk& chunk : moments_.chunks_of(stage)) {
    if (!chunk.scale_row) host.clear_moments(state_of(stage, chunk));
  }
}

void BankOptimizer::apply_on_host(int64_t stage, HostStep& host, const OptimizerStep& update) {
  if (!is_on_host(stage) || moments_.chunks_of(stage).empty()) return;
  std::vector<std::pair<TrainedValues, OptimizerStep>> work;
  for (const MomentChunk& chunk : moments_.chunks_of(stage)) {
    work.emplace_back(state_of(stage, chunk), update_of(chunk, update));
    work.back().first.gradients = values_in(bank_.gradients(), stage, chunk.values);
  }
  const auto start = [&host, work] {
    for (const auto& [values, own_update] : work) host.apply(values, own_update);
    return host.end();
  };
  const Tensor result = values_in(bank_.trained(), stage, bank_.trained_sharding().own(stage));
  device_.backlog().add({.result = result, .start = start});
}

bool BankOptimizer::is_summed_early(int64_t stage) const {
  return bank_.trained_sharding().group().alone() && tensor_ranks_.alone() &&
         is_offloaded(homes_.gradients, stage);
}

void BankOptimizer::sum_early(int64_t stage, Tensor gradients) {
  if (!is_summed_early(stage)) return;
  device_.kernels().fill(sum_of(stage), 0);
  for (const Chunk& chunk : chunks_.at(bank_.kind_of(stage)))
    device_.kernels().add_squares(sum_of(stage), gradients.slice(chunk.values).flat());
}

void BankOptimizer::clear_gradients() {
  if (stage_sums_.empty()) return;
  device_.kernels().fill(stage_sums_, 0);
  if (bank_.trained_sharding().group().alone()) {
    bank_.restart_gradients(std::bind_front(&BankOptimizer::sum_early, this));
    return;
  }
  Store& gradients = bank_.gradients();
  each_chunk([&](int64_t /*stage*/, Piece piece, const Chunk& /*chunk*/) {
    device_.kernels().fill(Lease{gradients.acquire(piece, Access::write)}.flat(), 0);
  });
}

void BankOptimizer::complete_gradients(Tensor total) {
  Store& store = bank_.gradients();
  const int64_t capacity = std::min(bank_.trained_sharding().longest_shard(), chunk_values);
  // This shard may have nothing to sum. It takes the buffer anyway, as one plan serves all ranks.
  sum_over(device_, tensor_ranks_, {Space::device, 0, store.dtype(), 0, 0}, capacity);
  each_chunk([&](int64_t stage, Piece piece, const Chunk& chunk) {
    if (is_summed_early(stage)) return;
    const Lease gradients = store.acquire(piece, chunk.split ? Access::read : Access::update);
    if (!chunk.split) sum_over(device_, tensor_ranks_, gradients, capacity);
    if (chunk.split || tensor_ranks_.index == 0)
      device_.kernels().add_squares(sum_of(stage), gradients.flat());
  });
  if (!stage_sums_.empty()) device_.kernels().add_column_sums(total, stage_sums_);
}

Optimizer::Optimizer(ModelWeights& weights, const Job& job, const Layout& layout)
    : weights_(weights), kind_(job.optimizer) {
  Device& device = weights.device();
  if (kind_ == OptimizerKind::adamw_8bit) {
    const Tensor maps = dynamic_maps_on_host();
    maps_ = device.arena(Space::device)
                .take(Part::scratch, "maps", job.precision.wide, maps.rows(), maps.columns());
    device.upload(maps_, maps);
  }
  if (layout.homes.optimizer != Home::device)
    host_step_.emplace(device, largest_stage(weights, job, layout.homes), job.host_threads);
  const Groups groups{layout.mesh, device.network().rank().index};
  for (WeightBank* bank : weights.banks()) {
    bank->take_masters();
    banks_.emplace_back(weights, *bank, job.optimizer, groups.tensor, layout.homes);
  }
}

// In a real run, the end of the gradients' phase has already worked off the backlog.
Optimizer::~Optimizer() {
  weights_.device().backlog().abandon();
  for (BankOptimizer& optimizer : banks_) optimizer.bank().drop_masters();
}

template <typename Body>
void Optimizer::each_stage(Body body) {
  const auto visit = [&](const WeightBank& bank, Span stages) {
    BankOptimizer& optimizer = *std::ranges::find_if(
        banks_, [&](const BankOptimizer& some) { return &some.bank() == &bank; });
    const Span present = stages.overlap({0, std::ssize(bank.stages())});
    for (int64_t stage = present.begin; stage < present.end; ++stage) body(optimizer, stage);
  };
  constexpr int64_t all = std::numeric_limits<int64_t>::max();
  const int64_t after_embedding = weights_.model().embedding_stages();
  visit(weights_.vocabulary(), {0, after_embedding});
  visit(weights_.layers(), {0, all});
  visit(weights_.final_norm(), {0, all});
  visit(weights_.vocabulary(), {after_embedding, all});
}

void Optimizer::clear_moments() {
  for (BankOptimizer& bank : banks_) {
    bank.moments().clear_scales();
    bank.clear_moments_on_device();
  }
  if (!host_step_) return;
  each_stage(
      [&](BankOptimizer& bank, int64_t stage) { bank.clear_moments_on_host(stage, *host_step_); });
  weights_.device().backend().wait(host_step_->end());
}

void Optimizer::clear_gradients() {
  weights_.device().backlog().await_all();
  for (BankOptimizer& bank : banks_) bank.clear_gradients();
}

void Optimizer::complete_gradients(Tensor total) {
  for (BankOptimizer& bank : banks_) bank.complete_gradients(total);
}

void Optimizer::apply(const OptimizerStep& update) {
  for (BankOptimizer& bank : banks_) bank.share_peaks(update, maps_);
  if (host_step_) {
    each_stage([&](BankOptimizer& bank, int64_t stage) {
      bank.apply_on_host(stage, *host_step_, update);
    });
  }
  for (BankOptimizer& bank : banks_) {
    bank.bank().forget_gathered();
    bank.apply_on_device(update, maps_);
  }
}

}  // namespace longtune
