#include "train/coded_moment_files.h"

#include <fmt/format.h>

#include "core/error.h"
#include "parallel/host_collectives.h"
#include "train/places.h"

namespace longtune {
namespace {

using MomentEntries = std::vector<StoredTensor>;

// The mean, the square, and their scales if they have any. LoRA's matrices keep their padding,
// since their blocks include it. A matrix that a layer does not have at all has no tensors.
MomentEntries moment_entries(Optimizer& optimizer, const ModelStage& stage, const Weight& weight) {
  if (!weight.trained || values_in(stage.stored_shape(weight)) == 0) return {};
  const bool is_coded = has_coded_moments(optimizer.weights().model(), stage, weight);
  const auto named = [&](std::string_view part) {
    return fmt::format("{}.{}", stage.stored_name(weight), part);
  };
  MomentEntries entries;
  for (const std::string_view moment : moment_names)
    entries.push_back({named(moment), is_coded ? DType::byte : DType::float32, weight.shape});
  if (is_coded) {
    const int64_t blocks = divide_up(weight.whole_size(), moment_block_values);
    entries.push_back({named("absmax"), DType::float32, {blocks, 2}});
  }
  return entries;
}

// Some of a file's tensor that this rank holds.
struct HeldMoments {
  StoredTensor stored;
  Tensor home;       // one row
  BlockEdges edges;  // where its values are in the file's tensor
  bool is_copy;      // of what the first tensor-parallel rank holds
};

std::vector<HeldMoments> held_moments(Optimizer& optimizer, const StoredTensors& file) {
  const bool is_first = optimizer.weights().model().partition.tensor.index == 0;
  std::vector<HeldMoments> all;
  const auto add = [&](const MomentEntries& entries, const MomentChunk& chunk,
                       const TrainedValues& state) {
    const std::array homes{state.mean, state.square, state.scales.flat()};
    const std::array edges{chunk.edges, chunk.edges,
                           BlockEdges{.skipped = 2 * chunk.edges.first_block}};
    for (size_t at = 0; at < entries.size(); ++at) {
      const StoredTensor& stored = file.at(entries[at].name, entries[at].shape);
      if (stored.dtype != entries[at].dtype) {
        refuse("{} in {} is {}, but adamw_8bit keeps it as {}.", stored.name,
               file.source().string(), name_of(stored.dtype), name_of(entries[at].dtype));
      }
      all.push_back({stored, homes.at(at), edges.at(at), !is_first && !chunk.weight->is_split()});
    }
  };
  for (BankOptimizer& bank : optimizer.banks()) {
    const std::span<const ModelStage> stages = bank.bank().stages();
    for (int64_t stage = 0; stage < std::ssize(stages); ++stage) {
      for (const MomentChunk& chunk : bank.moments().chunks_of(stage)) {
        add(moment_entries(optimizer, stages[stage], *chunk.weight), chunk,
            bank.moments().at_home(stage, chunk));
      }
    }
  }
  return all;
}

// Calls `body(run, its first element in the file's tensor)` for each run of the buffer that is
// unbroken there. The buffer stands for the held values from `first` on.
template <typename Body>
void each_stored_run(const BlockEdges& edges, Tensor buffer, int64_t first, Body body) {
  for (int64_t done = 0; done < buffer.size();) {
    int64_t count = buffer.size() - done;
    if (edges.columns < edges.width)
      count = std::min(count, edges.columns - (edges.skipped + first + done) % edges.columns);
    body(buffer.slice_columns({done, done + count}), edges.index_of(first + done));
    done += count;
  }
}

void read_held(Device& device, const HeldMoments& held) {
  const Tensor room = device.file_buffer(held.stored.dtype);
  for (const Span part : Parts{{0, held.home.size()}, room.size()}) {
    const Tensor buffer = room.slice_columns({0, part.size()});
    each_stored_run(held.edges, buffer, part.begin,
                    [&](Tensor run, int64_t first) { held.stored.read(run, first); });
    device.upload(held.home.slice_columns(part), buffer);
  }
}

void write_held(Device& device, const HeldMoments& held) {
  const Tensor room = device.file_buffer(held.stored.dtype);
  for (const Span part : Parts{{0, held.home.size()}, room.size()}) {
    const Tensor buffer = room.slice_columns({0, part.size()});
    device.download(buffer, held.home.slice_columns(part));
    if (buffer.dtype() == DType::float32) insist_on_finite(buffer, held.stored.name);
    each_stored_run(held.edges, buffer, part.begin,
                    [&](Tensor run, int64_t first) { held.stored.write(run, first); });
  }
}

}  // namespace

void load_coded_moments(Optimizer& optimizer, const StoredTensors& file) {
  optimizer.clear_moments();  // for the matrices that have no tensors
  Device& device = optimizer.weights().device();
  if (!device.holds_data()) return;
  for (const HeldMoments& held : held_moments(optimizer, file)) read_held(device, held);
}

// Hosts take turns, as they do for the weights. Ranks that share a block all write its scales,
// which have the same bits on each.
void save_coded_moments(Optimizer& optimizer, const Path& path) {
  Device& device = optimizer.weights().device();
  MomentEntries entries;
  optimizer.weights().model().each_weight([&](const ModelStage& stage, const Weight& weight) {
    std::ranges::move(moment_entries(optimizer, stage, weight), std::back_inserter(entries));
  });
  // The codes come last, so that every float32 tensor is aligned.
  std::ranges::stable_partition(
      entries, [](const StoredTensor& entry) { return entry.dtype != DType::byte; });
  const HostCollectives collectives{device.network()};
  collectives.host_by_host([&] {
    const StoredTensors file = StoredTensors::create(draft_of(path), entries);
    for (const HeldMoments& held : held_moments(optimizer, file)) {
      if (!held.is_copy) write_held(device, held);
    }
    File{draft_of(path), File::Mode::append}.sync();
  });
  collectives.lead([&] { publish(path); });
}

}  // namespace longtune
