#pragma once

// AdamW with 8-bit moments. A warp has one block, and each of its threads one pack, so the new
// moments stay in registers until the block's scales are known.

#include "backend/cuda/device/team.h"

namespace longtune::cuda::fused {

static_assert(warp_threads * pack_size == moment_block_values, "a warp holds a block");

// The codes of a pack, with the first in the lowest byte.
struct alignas(8) PackedCodes {
  uint32_t low, high;

  int operator[](int i) const {
    return static_cast<int>((i < 4 ? low : high) >> (i % 4 * 8) & 255U);
  }
};

template <typename Code>
PackedCodes packed_codes(Code code) {
  const auto byte = [&](int i) { return static_cast<uint32_t>(code(i)) << (i % 4 * 8); };
  return {byte(0) | byte(1) | byte(2) | byte(3), byte(4) | byte(5) | byte(6) | byte(7)};
}

inline bool codes_move_whole(const void* address, Place place) {
  return place.count == pack_size &&
         reinterpret_cast<uintptr_t>(address) % sizeof(PackedCodes) == 0;
}

// Beyond the place's values they are the code of zero.
template <typename Places>
PackedCodes fetch_codes(const Matrix& matrix, Place place) {
  const auto* from = address_of<unsigned char>(matrix, 0, place.column);
  if (codes_move_whole(from, place)) return *reinterpret_cast<const PackedCodes*>(from);
  return packed_codes(
      [&](int i) { return i < place.count ? int{from[i]} : int{Places::zero_code}; });
}

// In a loop, NVRTC would compute some of the slopes for every value.
template <typename Places, int decade>
float lowest_line(float magnitude) {
  constexpr float slope = Places::slope(decade);
  constexpr float offset = Places::offset(decade);
  if constexpr (decade == 0) {
    return slope * magnitude + offset;
  } else {
    return fminf(slope * magnitude + offset, lowest_line<Places, decade - 1>(magnitude));
  }
}

template <typename Places>
int nearest_code(float fraction, const Matrix& maps) {
  const float* entries = address_of<float>(maps, Places::index, Places::zero_code);
  const float magnitude = fabsf(fraction);
  // A NaN gets the last place too.
  const auto below = static_cast<int>(
      fminf(lowest_line<Places, Places::decades - 1>(magnitude), Places::last_place - 1));
  const int place = below + (2 * magnitude > entries[below] + entries[below + 1] ? 1 : 0);
  const int code = Places::zero_code + (fraction < 0 ? -place : place);
  return code < 0 ? 0 : code;  // The signed map has no -1.
}

// This thread's pack of both moments after the step, and its block's largest magnitudes. A spare
// warp has no values. Every thread must make one.
struct NewMoments {
  int64_t block;
  Place place;
  Pack mean, square;
  float mean_peak, square_peak;
  bool leads;  // a block that exists
};

template <typename Places>
Pack decoded(const CodedMeans& call, int64_t block, PackedCodes codes) {
  const float* map = address_of<float>(call.maps, Places::index);
  const float scale =
      block < call.edges.blocks ? element<float>(call.scales, block, Places::index) : 0;
  return pack_of([&](int i) { return scale * map[codes[i]]; });
}

inline NewMoments new_moments(const CodedMeans& call) {
  const int64_t block = index_in_grid() / warp_threads;
  const int64_t first = call.edges.start_of(block);
  const Team team{warp_threads, 0, first, call.edges.start_of(block + 1) - first};
  const Place place = team.place(team.first_offset());
  const PackedCodes means = fetch_codes<MeanPlaces>(call.mean.values, place);
  const PackedCodes squares = fetch_codes<SquarePlaces>(call.square.values, place);
  const Pack gradient = call.gradient_scale * load(call.gradients, place);
  const Pack mean =
      call.mean.kept * decoded<MeanPlaces>(call, block, means) + call.mean.taken * gradient;
  const Pack square = call.square.kept * decoded<SquarePlaces>(call, block, squares) +
                      call.square.taken * (gradient * gradient);
  const Pack magnitudes = pack_of([&](int i) { return fabsf(mean[i]); });
  // These also make sure that the whole warp has read the old scales.
  const float mean_peak = team.reduce(fold(magnitudes, Larger{}), Larger{});
  const float square_peak = team.reduce(fold(square, Larger{}), Larger{});
  const bool leads = team.member() == 0 && block < call.edges.blocks;
  return {block, place, mean, square, mean_peak, square_peak, leads};
}

template <typename Places>
void round_and_store(const OptimizeCoded& call, const NewMoments& now, const Matrix& stored,
                     const Pack& values, float peak) {
  const float scale =
      call.peaks.rows > 0 ? element<float>(call.peaks, now.block, Places::index) : peak;
  if (now.leads) element<float>(call.means.scales, now.block, Places::index) = scale;
  const float inverse = 1 / fmaxf(scale, least_moment_scale);
  const PackedCodes codes = packed_codes(
      [&](int i) { return nearest_code<Places>(inverse * values[i], call.means.maps); });
  auto* to = address_of<unsigned char>(stored, 0, now.place.column);
  if (!codes_move_whole(to, now.place))
    return each_value(now.place, [&](int i) { to[i] = static_cast<unsigned char>(codes[i]); });
  *reinterpret_cast<PackedCodes*>(to) = codes;
}

inline void compute(const OptimizeCoded& call) {
  const CodedMeans& means = call.means;
  const NewMoments now = new_moments(means);
  if (now.block >= means.edges.blocks) return;
  const Pack weights = load(call.weights, now.place);
  const Pack step = pack_of([&](int i) {
    return means.mean.unbias * now.mean[i] /
           (sqrtf(means.square.unbias * now.square[i]) + call.epsilon);
  });
  store(call.weights, now.place, weights - call.rate * (step + call.decay * weights));
  round_and_store<MeanPlaces>(call, now, means.mean.values, now.mean, now.mean_peak);
  round_and_store<SquarePlaces>(call, now, means.square.values, now.square, now.square_peak);
}

inline void compute(const FindMomentPeaks& call) {
  const NewMoments now = new_moments(call.means);
  if (!now.leads) return;
  element<float>(call.peaks, now.block, MeanPlaces::index) = now.mean_peak;
  element<float>(call.peaks, now.block, SquarePlaces::index) = now.square_peak;
}

inline void compute(const KeepLarger& call) {
  const Place place = own_place(call.out);
  if (place.empty()) return;
  const Packet other = fetch(call.in, place);
  const Pack own = load(call.out, place);
  const Pack in = widen(other);
  store(call.out, place, pack_of([&](int i) { return fmaxf(own[i], in[i]); }));
}

}  // namespace longtune::cuda::fused
