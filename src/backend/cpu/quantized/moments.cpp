#define HWY_TARGET_INCLUDE "backend/cpu/quantized/moments.cpp"
#include "backend/cpu/each_target.h"

#include <array>
#include <cmath>
#include <cstring>

#include "backend/cpu/checks.h"
#include "backend/cpu/vector_kernels-inl.h"
#include "backend/cpu/vectors-inl.h"

// AdamW with 8-bit moments. A block's new moments stay on the stack until its scales are known.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToSigned<FloatTag> integer_tag;
constexpr hn::Rebind<uint8_t, FloatTag> code_tag;

// One moment of one block. Offsets count from the block's first value.
template <typename Places>
class BlockMoment {
 public:
  BlockMoment(const CodedMoments& moments, Tensor codes, int64_t block, Span values)
      : peak_(splat(0)),
        map_(moments.maps.row<float>(Places::index)),
        stored_codes_(codes.data<uint8_t>() + values.begin),
        stored_scale_(moments.scales.row<float>(block) + Places::index),
        old_scale_(*stored_scale_),
        count_(values.size()) {
    if (count_ < moment_block_values) codes_.fill(Places::zero_code);
    if (count_ > 0) std::memcpy(codes_.data(), stored_codes_, static_cast<size_t>(count_));
  }

  // Moves the running mean towards `sample`, and returns it.
  HWY_INLINE Floats advance(int64_t offset, Floats sample, double beta) {
    const auto codes = hn::PromoteTo(integer_tag, hn::LoadU(code_tag, &codes_[offset]));
    const Floats before = hn::GatherIndex(float_tag, map_, codes) * splat(old_scale_);
    const Floats after = hn::MulAdd(splat(beta), before, splat(1 - beta) * sample);
    store(&values_[offset], after);
    peak_ = hn::Max(peak_, hn::Abs(after));
    return after;
  }

  HWY_INLINE float peak() const { return hn::GetLane(hn::MaxOfLanes(float_tag, peak_)); }

  // midpoints[i] lies between the entries at places i and i + 1.
  HWY_INLINE void round_and_store(float scale, const float* midpoints) {
    const Floats inverse = splat(1 / std::max(scale, least_moment_scale));
    for (int64_t offset = 0; offset < count_; offset += lanes) {
      const auto codes = nearest_codes(load(&values_[offset]) * inverse, midpoints);
      hn::StoreU(hn::DemoteTo(code_tag, codes), code_tag, &codes_[offset]);
    }
    if (count_ > 0) std::memcpy(stored_codes_, codes_.data(), static_cast<size_t>(count_));
    *stored_scale_ = scale;
  }

 private:
  using Integers = hn::Vec<decltype(integer_tag)>;

  template <int decade>
  static HWY_INLINE Floats lowest_line(Floats magnitude) {
    constexpr float slope = Places::slope(decade);
    constexpr float offset = Places::offset(decade);
    const Floats line = hn::MulAdd(magnitude, splat(slope), splat(offset));
    if constexpr (decade == 0) {
      return line;
    } else {
      return hn::Min(line, lowest_line<decade - 1>(magnitude));
    }
  }

  // The signed map has no -1. That place would be code -1, which saturates to 0 as it is stored.
  static HWY_INLINE Integers nearest_codes(Floats fractions, const float* midpoints) {
    const Floats magnitude = hn::Abs(fractions);
    const Integers below =
        hn::Clamp(hn::ConvertTo(integer_tag, lowest_line<Places::decades - 1>(magnitude)),
                  hn::Zero(integer_tag), hn::Set(integer_tag, Places::last_place - 1));
    const auto goes_up = magnitude > hn::GatherIndex(float_tag, midpoints, below);
    const Integers place =
        below + hn::IfThenElseZero(hn::RebindMask(integer_tag, goes_up), hn::Set(integer_tag, 1));
    const auto is_negative = hn::RebindMask(integer_tag, fractions < splat(0));
    return hn::Set(integer_tag, Places::zero_code) +
           hn::IfThenElse(is_negative, hn::Neg(place), place);
  }

  Floats peak_;
  const float* map_;
  uint8_t* stored_codes_;
  float* stored_scale_;
  float old_scale_;
  int64_t count_;
  std::array<uint8_t, moment_block_values> codes_;
  std::array<float, moment_block_values> values_;
};

template <typename Places>
std::array<float, Places::last_place> midpoints_of(Tensor maps) {
  const float* entries = maps.row<float>(Places::index) + Places::zero_code;
  std::array<float, Places::last_place> midpoints{};
  for (int place = 0; place < Places::last_place; ++place)
    midpoints[place] = (entries[place] + entries[place + 1]) / 2;
  return midpoints;
}

struct Block {
  Block(const CodedMoments& moments, int64_t index)
      : values{moments.edges.start_of(index), moments.edges.start_of(index + 1)},
        mean(moments, moments.mean, index, values),
        square(moments, moments.square, index, values) {}

  // Calls `use(at, mean, square)` with each vector of the new moments.
  template <typename Use>
  HWY_INLINE void advance(Row gradients, OptimizerStep update, Use use) {
    for (const Span at : Vectors{values}) {
      const int64_t offset = at.begin - values.begin;
      const Floats gradient = gradients.load(at) * splat(update.gradient_scale);
      use(at, mean.advance(offset, gradient, update.beta1),
          square.advance(offset, gradient * gradient, update.beta2));
    }
  }

  Span values;
  BlockMoment<MeanPlaces> mean;
  BlockMoment<SquarePlaces> square;
};

// The optimizer on the host may bring blocks that have no values at all.
bool has_values(Tensor tensor, DType dtype, const BlockEdges& edges) {
  return edges.count == 0 || (tensor.dtype() == dtype && has_shape(tensor, 1, edges.count));
}

void check_moments(const CodedMoments& moments, Tensor gradients, Tensor peaks) {
  const BlockEdges& edges = moments.edges;
  ensure(has_values(moments.mean, DType::byte, edges) &&
             has_values(moments.square, DType::byte, edges) &&
             has_values(gradients, DType::float32, edges),
         "8-bit moments have two codes for each float32 gradient");
  ensure(wide(moments.scales, moments.maps, peaks) && has_shape(moments.maps, 2, 256) &&
             has_shape(moments.scales, edges.blocks, 2) &&
             (peaks.empty() || same_shape(peaks, moments.scales)),
         "8-bit moments have two maps, and two float32 scales for each block");
}

}  // namespace

void VectorKernels::optimize_coded(Tensor weights, CodedMoments moments, Tensor gradients,
                                   Tensor peaks, OptimizerStep update) {
  check_moments(moments, gradients, peaks);
  ensure(has_values(weights, DType::float32, moments.edges), "each gradient has a float32 weight");
  const auto step = static_cast<double>(update.step);
  const double rate = update.rate / (1 - std::pow(update.beta1, step));
  const double correction = 1 / std::sqrt(1 - std::pow(update.beta2, step));
  const double kept = 1 - update.rate * update.decay;
  const auto mean_midpoints = midpoints_of<MeanPlaces>(moments.maps);
  const auto square_midpoints = midpoints_of<SquarePlaces>(moments.maps);
  workers_.for_each(moments.edges.blocks, moment_block_values, [&](int64_t index) {
    const Row row{weights, 0};
    Block block{moments, index};
    block.advance({gradients, 0}, update, [&](Span at, Floats mean, Floats square) {
      const Floats spread = hn::MulAdd(hn::Sqrt(square), splat(correction), splat(update.epsilon));
      row.store(at, hn::NegMulAdd(splat(rate), mean / spread, row.load(at) * splat(kept)));
    });
    const std::array own{block.mean.peak(), block.square.peak()};
    const float* scales = peaks.empty() ? own.data() : peaks.row<float>(index);
    block.mean.round_and_store(scales[MeanPlaces::index], mean_midpoints.data());
    block.square.round_and_store(scales[SquarePlaces::index], square_midpoints.data());
  });
}

void VectorKernels::find_moment_peaks(Tensor peaks, CodedMoments moments, Tensor gradients,
                                      OptimizerStep update) {
  check_moments(moments, gradients, peaks);
  workers_.for_each(peaks.rows(), moment_block_values, [&](int64_t index) {
    Block block{moments, index};
    block.advance({gradients, 0}, update, [](Span /*at*/, Floats /*mean*/, Floats /*square*/) {});
    peaks.row<float>(index)[MeanPlaces::index] = block.mean.peak();
    peaks.row<float>(index)[SquarePlaces::index] = block.square.peak();
  });
}

void VectorKernels::keep_larger(Tensor out, Tensor in) {
  ensure(wide(out, in) && same_shape(out, in), "keep_larger gets float32 tensors of one shape");
  workers_.for_each_piece(out, [&](int64_t row, Span columns) {
    const Row to{out, row};
    const Row from{in, row};
    for (const Span at : Vectors{columns}) to.store(at, hn::Max(to.load(at), from.load(at)));
  });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
