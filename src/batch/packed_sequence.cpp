#include "batch/packed_sequence.h"

#include <algorithm>
#include <set>

#include "core/error.h"

namespace longtune {
namespace {

struct Bin {
  std::vector<int64_t> members;
  int64_t tokens = 0;
  double cost = 0;
};

// The longest unit first, each into the cheapest bin that has room for it.
std::vector<Bin> fill_bins(std::vector<Bin> units, const Layout& layout) {
  std::ranges::stable_sort(units, std::greater<>{}, &Bin::tokens);
  int64_t tokens = 0;
  for (const Bin& unit : units) tokens += unit.tokens;

  std::vector<Bin> bins;
  std::set<std::pair<double, size_t>> open;  // by cost
  const auto add_bins = [&](int64_t count) {
    for (count = round_up(count, layout.mesh.data); count > 0; --count) {
      open.emplace(0, bins.size());
      bins.emplace_back();
    }
  };
  add_bins(divide_up(tokens, layout.sequence_tokens));
  for (const Bin& unit : units) {
    ensure(unit.tokens > 0 && unit.tokens <= layout.sequence_tokens,
           "every sample fits a packed sequence");
    const auto has_room = [&](const auto& entry) {
      return bins[entry.second].tokens + unit.tokens <= layout.sequence_tokens;
    };
    if (std::none_of(open.begin(), open.end(), has_room)) add_bins(1);
    const size_t index =
        open.extract(std::find_if(open.begin(), open.end(), has_room)).value().second;
    Bin& bin = bins[index];
    bin.members.insert(bin.members.end(), unit.members.begin(), unit.members.end());
    bin.tokens += unit.tokens;
    bin.cost += unit.cost;
    if (bin.tokens + units.back().tokens <= layout.sequence_tokens) open.emplace(bin.cost, index);
  }
  return bins;
}

// Of one data-parallel rank. Sequences are added only when all others are over half full.
int64_t room_in_sequences(int64_t step_tokens, const Layout& layout) {
  return 2 * divide_up(step_tokens, layout.mesh.data) + layout.sequence_tokens;
}

std::vector<int64_t> boundaries_of(std::span<const Sample> step, std::span<const int64_t> members) {
  std::vector<int64_t> boundaries{0};
  for (const int64_t member : members) {
    boundaries.push_back(boundaries.back() + step[static_cast<size_t>(member)].length);
  }
  return boundaries;
}

}  // namespace

PackedSequence::PackedSequence(std::span<const Sample> step, std::vector<int64_t> members,
                               const Layout& layout)
    : members_(std::move(members)),
      boundaries_(boundaries_of(step, members_)),
      zigzag_(boundaries_.back(), layout) {}

std::vector<PackedSequence> pack_samples(int64_t data_rank, std::span<const Sample> step,
                                         const Layout& layout, const Cost& cost, int64_t together) {
  std::vector<Bin> units(static_cast<size_t>(divide_up(std::ssize(step), together)));
  for (int64_t sample = 0; sample < std::ssize(step); ++sample) {
    Bin& unit = units[sample / together];
    unit.members.push_back(sample);
    unit.tokens += step[sample].length;
    unit.cost += cost(step[sample].length);
  }
  std::vector<Bin> bins = fill_bins(std::move(units), layout);
  std::ranges::stable_sort(bins, std::greater<>{}, &Bin::cost);
  std::vector<PackedSequence> sequences;
  for (int64_t index = data_rank; index < std::ssize(bins); index += layout.mesh.data) {
    sequences.emplace_back(step, std::move(bins[static_cast<size_t>(index)].members), layout);
  }
  return sequences;
}

// A context-parallel rank's part of each sequence is rounded up.
int64_t most_held_of_step(int64_t step_tokens, const Layout& layout) {
  const int64_t room = room_in_sequences(step_tokens, layout);
  const int64_t rounding = layout.mesh.context > 1 ? divide_up(room, layout.sequence_tokens) : 0;
  return std::min(step_tokens, room) / layout.mesh.context + rounding;
}

int64_t most_tiles_of_step(int64_t step_tokens, const Layout& layout) {
  return divide_up(room_in_sequences(step_tokens, layout), layout.sequence_tokens) *
         Zigzag{layout.sequence_tokens, layout}.rounds().size();
}

}  // namespace longtune
