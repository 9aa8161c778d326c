#include "format/quantized/quantizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/dynamic_map.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr int64_t scales_a_group = 256;  // share a scale of their own in double quantization
constexpr float least_divisor = 1e-38F;

// Magnitudes are ordered as their bits are, with NaN last. The compiler vectorises this form.
float largest_magnitude(std::span<const float> values) {
  int32_t most = 0;
  for (const float value : values) most = std::max(most, std::bit_cast<int32_t>(value) & INT32_MAX);
  return std::bit_cast<float>(most);
}

// Finds the nearest of the 16 values. A tie goes to the lower one.
class NearestCode {
 public:
  explicit NearestCode(Code code) {
    const std::span<const float> values = values_of_codes(code);
    std::iota(ascending_.begin(), ascending_.end(), 0);
    std::ranges::stable_sort(ascending_, {}, [&](uint8_t some) { return values[some]; });
    for (size_t index = 0; index < midpoints_.size(); ++index)
      midpoints_[index] = (values[ascending_[index]] + values[ascending_[index + 1]]) / 2;
  }

  // It goes in two loops, so that the first can be vectorised.
  void find(std::span<uint8_t> codes, std::span<const float> values) const {
    const std::array midpoints = midpoints_;
    for (size_t at = 0; at < values.size(); ++at) {
      int32_t below = 0;
      for (const float midpoint : midpoints) below += midpoint < values[at] ? 1 : 0;
      codes[at] = static_cast<uint8_t>(below);
    }
    for (uint8_t& code : codes) code = ascending_[code];
  }

 private:
  std::array<uint8_t, 16> ascending_{};
  std::array<float, 15> midpoints_{};
};

// Each scale becomes what its 8-bit code gives back.
void round_scales(std::span<float> scales, float mean) {
  const DynamicMap& map = signed_dynamic_map();
  for (float& scale : scales) scale -= mean;
  const float largest = largest_magnitude(scales);
  for (float& scale : scales) {
    const float fraction = scale * (1 / std::max(largest, least_divisor));
    const auto* const above = std::lower_bound(map.begin() + 1, map.end() - 1, fraction);
    const float nearest = fraction > (above[-1] + above[0]) / 2 ? above[0] : above[-1];
    scale = nested_scale(nearest, largest, mean);
  }
}

class Quantizer final : public QuantizedTensor {
 public:
  Quantizer(const StoredTensor& plain, ValueReader read, FourBitRule rule)
      : QuantizedTensor(rule.format(), plain.shape),
        plain_(plain),
        read_(std::move(read)),
        nearest_(rule.code) {
    if (rule.quantizes_scales) mean_scale_ = find_mean_scale();
  }

  std::vector<StoredTensor> parts() const override { return {plain_}; }

 private:
  float find_mean_scale() const {
    double sum = 0;
    for (const Span some : Parts{{0, plain_.size()}, 4 * scales_a_group * format().block}) {
      const std::vector<float> values = read_(some);
      for (const Span block : Parts{{0, some.size()}, format().block})
        sum += largest_magnitude(std::span{values}.subspan(block.begin, block.size()));
    }
    return static_cast<float>(sum / static_cast<double>(divide_up(plain_.size(), format().block)));
  }

  // Returns the block's scale, and leaves its values divided by that.
  float normalize(std::span<float> block) const {
    const float scale = largest_magnitude(block);
    const float divisor = std::max(scale, least_divisor);
    if (std::ssize(block) < format().block) {  // bitsandbytes divides only in a short block.
      for (float& value : block) value /= divisor;
    } else {
      for (float& value : block) value *= 1 / divisor;
    }
    return scale;
  }

  // The rows are read with their neighbours, as far as they share a block or a group of scales.
  void fill(QuantizedRows& rows) const override {
    const int64_t block = format().block;
    const int64_t unit = mean_scale_ ? scales_a_group * block : block;
    const Span wanted = rows.values();
    const Span all{wanted.begin / unit * unit, std::min(round_up(wanted.end, unit), plain_.size())};
    std::vector<float> values = read_(all);
    std::vector<float> scales;
    for (const Span some : Parts{{0, all.size()}, block})
      scales.push_back(normalize(std::span{values}.subspan(some.begin, some.size())));
    rows.codes.resize(wanted.size());
    nearest_.find(rows.codes, std::span{values}.subspan(wanted.begin - all.begin, wanted.size()));
    for (const Span some : Parts{{0, mean_scale_ ? std::ssize(scales) : 0}, scales_a_group})
      round_scales(std::span{scales}.subspan(some.begin, some.size()), mean_scale_.value_or(0));
    const Span own = rows.blocks().shifted(-all.begin / block);
    rows.scales.assign(scales.begin() + own.begin, scales.begin() + own.end);
  }

  StoredTensor plain_;
  ValueReader read_;
  NearestCode nearest_;
  std::optional<float> mean_scale_;  // if the scales are quantized
};

}  // namespace

std::string FourBitRule::options() const {
  std::string words = "--load_in_4bit";
  if (code != Code::nf4)
    words += fmt::format(" --bnb_4bit_quant_type {}", name_in(four_bit_names, code));
  return quantizes_scales ? words + " --use_bnb_nested_quant" : words;
}

StoredTensor quantized_view(const StoredTensor& plain, ValueReader read, FourBitRule rule) {
  return view_of(std::make_shared<Quantizer>(plain, std::move(read), rule));
}

}  // namespace longtune
