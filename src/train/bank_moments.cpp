#include "train/bank_moments.h"

#include <cstring>

namespace longtune {
namespace {

std::vector<int64_t> moment_kinds(const WeightBank& bank, const Architecture& model,
                                  OptimizerKind optimizer) {
  const bool differ = optimizer == OptimizerKind::adamw_8bit &&
                      bank.stages().data() == model.vocabulary_stages().data();
  std::vector<int64_t> kinds;
  for (int64_t stage = 0; stage < std::ssize(bank.stages()); ++stage)
    kinds.push_back(differ ? stage : bank.kind_of(stage));
  return kinds;
}

std::map<int64_t, StageMoments> layouts_of(const std::vector<int64_t>& kinds,
                                           const std::function<StageMoments(int64_t)>& layout_of) {
  std::map<int64_t, StageMoments> layouts;
  for (const int64_t kind : kinds) {
    if (!layouts.contains(kind)) layouts[kind] = layout_of(kind);
  }
  return layouts;
}

Span stage_blocks_of(const MomentChunk& chunk) {
  return Span{0, chunk.edges.blocks}.shifted(chunk.first_stage_block);
}

}  // namespace

BankMoments::BankMoments(Device& device, WeightBank& bank, const Architecture& model,
                         OptimizerKind optimizer,
                         const std::function<StageMoments(int64_t)>& layout_of)
    : device_(device),
      bank_(bank),
      kinds_(moment_kinds(bank, model, optimizer)),
      layouts_(layouts_of(kinds_, layout_of)),
      starts_(find_starts()),
      mean_(device, spec_of("mean", &MomentRows::wide, moments_kept_by(optimizer) > 1)),
      square_(device, spec_of("square", &MomentRows::wide, moments_kept_by(optimizer) > 0)),
      mean_codes_(device, spec_of("mean's codes", &MomentRows::codes)),
      square_codes_(device, spec_of("square's codes", &MomentRows::codes)),
      scales_(device, spec_of("moments' scales", &MomentRows::scales)),
      peaks_(device, spec_of("moments' peaks", &MomentRows::peaks)) {}

std::vector<MomentRows> BankMoments::find_starts() const {
  std::vector<MomentRows> starts(1);
  for (int64_t stage = 0; stage < std::ssize(kinds_); ++stage) {
    MomentRows end = starts.back();
    for (const auto store :
         {&MomentRows::wide, &MomentRows::codes, &MomentRows::scales, &MomentRows::peaks}) {
      end.*store += layout_of(stage).rows.*store;
    }
    starts.push_back(end);
  }
  return starts;
}

Store::Spec BankMoments::spec_of(std::string_view name, int64_t MomentRows::*rows,
                                 bool needed) const {
  Store::Spec spec = bank_.optimizer_spec(name, needed);
  if (!needed) return spec;
  int64_t first_resident = 0;
  while (first_resident < std::ssize(kinds_) && !bank_.is_resident(first_resident))
    ++first_resident;
  spec.rows = starts_.back().*rows;
  spec.resident_rows = spec.rows - starts_[first_resident].*rows;
  if (rows == &MomentRows::codes) spec.dtype = DType::byte;
  if (rows == &MomentRows::scales || rows == &MomentRows::peaks) spec.columns = 2;
  return spec;
}

TrainedValues BankMoments::at_home(int64_t stage, const MomentChunk& chunk) {
  const MomentRows& start = starts_[stage];
  const auto values_in = [&](Store& store, int64_t first) {
    if (store.empty()) return Tensor{};
    return store.at_home(Span{0, chunk.values.size()}.shifted(first + chunk.row)).flat();
  };
  if (!chunk.scale_row)
    return {.mean = values_in(mean_, start.wide), .square = values_in(square_, start.wide)};
  const Span blocks{0, chunk.edges.blocks};
  return {.mean = values_in(mean_codes_, start.codes),
          .square = values_in(square_codes_, start.codes),
          .scales = scales_.at_home(blocks.shifted(start.scales + *chunk.scale_row)),
          .peaks = chunk.peak_row ? peaks_.at_home(blocks.shifted(start.peaks + *chunk.peak_row))
                                  : Tensor{},
          .edges = chunk.edges};
}

void BankMoments::clear_scales() {
  if (scales_.empty() || !device_.holds_data()) return;
  const Tensor zeros = device_.file_buffer(scales_.dtype());
  std::memset(zeros.data(), 0, static_cast<size_t>(zeros.bytes()));
  for (size_t stage = 0; stage < kinds_.size(); ++stage) {
    const Span rows{starts_[stage].scales, starts_[stage + 1].scales};
    for (const Span part : Parts{rows, zeros.size() / 2})
      device_.upload(scales_.at_home(part), zeros.slice_columns({0, 2 * part.size()}));
  }
}

// Offloaded codes come to the device for this, so that the host need not wait for anything.
void BankMoments::find_own_peaks(Tensor peaks, int64_t stage, const OptimizerStep& update,
                                 Tensor maps) {
  const MomentRows& rows = layout_of(stage).rows;
  const bool is_offloaded =
      scales_.at_home({starts_[stage].scales, starts_[stage + 1].scales}).space() != Space::device;
  const int64_t most_blocks = std::min(rows.peaks, chunk_values / moment_block_values);
  const int64_t blocks = is_offloaded ? most_blocks : 0;
  Scope scope{device_.arena(Space::device)};
  const Tensor found = scope.take("peaks.found", peaks.dtype(), most_blocks, 2);
  const Tensor means = scope.take("peaks.means", DType::byte, blocks, moment_block_values);
  const Tensor squares = scope.take("peaks.squares", DType::byte, blocks, moment_block_values);
  const Tensor scales = scope.take("peaks.scales", scales_.dtype(), blocks, 2);
  const auto fetched = [&](Tensor room, Tensor home) {
    if (!is_offloaded) return home;
    const Tensor here = shaped_like(home, room);
    device_.backend().wait(device_.copy(here, home));
    return here;
  };
  for (const MomentChunk& chunk : chunks_of(stage)) {
    if (!chunk.peak_row) continue;
    const TrainedValues home = at_home(stage, chunk);
    const Lease gradients = bank_.gradients().acquire(
        {.rows = bank_.trained_sharding().rows(stage, chunk.values)}, Access::read);
    const Tensor own = found.first(chunk.edges.blocks);
    device_.kernels().find_moment_peaks(own,
                                        {.mean = fetched(means, home.mean),
                                         .square = fetched(squares, home.square),
                                         .scales = fetched(scales, home.scales),
                                         .maps = maps,
                                         .edges = chunk.edges},
                                        gradients.flat(), update);
    // Two sections of a fused matrix may share a block.
    device_.kernels().keep_larger(peaks.slice(stage_blocks_of(chunk)), own);
  }
}

// The ranks exchange a peak for every block of a stage, which is zero for those that are not cut.
// That is under 1% of the bytes of the stage's gradients, and no rank needs to know another's cuts.
void BankMoments::share_peaks(const OptimizerStep& update, Tensor maps, const Group& tensor_ranks) {
  if (peaks_.empty()) return;
  const Group& shards = bank_.trained_sharding().group();
  const auto kind = [&](int64_t stage) { return kind_of(stage); };
  device_.repeat_scattered({0, std::ssize(kinds_)}, kind, [&](int64_t stage) {
    const int64_t blocks = round_up(layout_of(stage).blocks, shards.size * tensor_ranks.size);
    if (blocks == 0) return;
    Scope scope{device_.arena(Space::device)};
    const Tensor peaks = scope.take("peaks", peaks_.dtype(), blocks, 2);
    device_.kernels().fill(peaks.flat(), 0);
    find_own_peaks(peaks, stage, update, maps);
    max_over(device_, tensor_ranks, peaks);
    max_over(device_, shards, peaks);
    for (const MomentChunk& chunk : chunks_of(stage)) {
      if (!chunk.peak_row) continue;
      const Tensor home = at_home(stage, chunk).peaks.flat();
      const Tensor own = peaks.slice(stage_blocks_of(chunk)).flat();
      if (home.space() == Space::device) {
        device_.kernels().convert(home, own);
      } else {
        device_.backend().wait(device_.copy(home, own));
      }
    }
  });
}

}  // namespace longtune
