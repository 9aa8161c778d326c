#pragma once

// The kernels that read quantized weights.

#include "backend/cuda/device/team.h"

namespace longtune::cuda::fused {

struct CodeValues {
  float of_codes[16];
};

// Threads look up different codes, which shared memory serves at once and the arguments' would not.
// Every thread of the block must call it.
inline const float* shared_code_values(const Quantized& matrix) {
  float* values = shared<CodeValues>().of_codes;
  if (thread_index() == 0) {
    for (int code = 0; code < 16; ++code) values[code] = matrix.code_values[code];
  }
  barrier();
  return values;
}

// Below 2^-6 the exponent stays, and there is no leading 1.
inline float widen_fp8(uint32_t code) {
  const float normal = float_of(((code & 0x7FU) << 20U) + (120U << 23U));
  const float value = normal < 0x1p-6F ? normal + normal - 0x1p-6F : normal;
  return (code & 0x80U) != 0 ? -value : value;
}

// A row of a quantized matrix.
struct QuantizedRow {
  const Quantized& matrix;
  const float* code_values;
  const uint32_t* words;
  int lead;

  QuantizedRow(const Quantized& whole, const float* values, int64_t row)
      : matrix(whole),
        code_values(values),
        words(address_of<uint32_t>(whole.words, row)),
        lead(whole.lead_step == 0
                 ? whole.first_lead
                 : static_cast<int>((whole.first_lead + row * whole.lead_step) % whole.block)) {}

  // A pack's codes lie in eight neighbouring bytes.
  Pack unscaled(int column) const {
    const int byte = matrix.has_four_bits ? column / 32 * 16 + column % 16 : column;
    const uint32_t front = words[byte / 4];
    const uint32_t back = words[byte / 4 + 1];
    const auto from_byte = [&](int i) { return (i < 4 ? front : back) >> (i % 4 * 8); };
    if (!matrix.has_four_bits) return pack_of([&](int i) { return widen_fp8(from_byte(i)); });
    const int half = column % 32 / 16 * 4;
    return pack_of([&](int i) { return code_values[from_byte(i) >> half & 15U]; });
  }

  // The place must not be empty. Beyond its count, the values are zero.
  Pack load(Place place) const {
    const int column = static_cast<int>(place.column);
    const Pack values = unscaled(column);
    const uint32_t* scales = words + matrix.code_words;
    const int block = matrix.block_shift < 0 ? (lead + column) / matrix.block
                                             : (lead + column) >> matrix.block_shift;
    if (place.count == pack_size && lead + column + pack_size <= (block + 1) * matrix.block)
      return float_of(scales[block]) * values;
    return pack_of([&](int i) {
      return i < place.count ? values[i] * float_of(scales[(lead + column + i) / matrix.block]) : 0;
    });
  }
};

inline void compute(const Dequantize& call) {
  const float* code_values = shared_code_values(call.in);
  const Place place = own_place(call.out);
  if (place.empty()) return;
  store(call.out, place, QuantizedRow{call.in, code_values, place.row}.load(place));
}

// Neighbouring teams have the same row of w, so it comes from memory only once.
inline void compute(const QuantizedGemm& call) {
  const float* code_values = shared_code_values(call.w);
  Team team = own_team(call.rows);
  const int64_t output = team.row;
  const int64_t first_token = team.first_column / call.rows.width * tokens_a_team;
  const int64_t tokens = call.x.rows - first_token;
  team.first_column = 0;
  const QuantizedRow weights{call.w, code_values, team.spare() ? 0 : output};
  float sums[tokens_a_team] = {};
  team.each_place([&](Place place) {
    Pack values = weights.load(place);
    if (call.as_bfloat16) values = widen(rounded(values, Format::bfloat16));
    for (int i = 0; i < tokens_a_team; ++i) {
      if (i < tokens) sums[i] += sum(values * load(call.x, place.in_row(first_token + i)));
    }
  });
  for (int i = 0; i < tokens_a_team; ++i) {
    const float total = team.reduce(sums[i]);
    if (team.spare() || team.member() > 0 || i >= tokens) continue;
    assign_or_add(call.out, {first_token + i, output, 1}, call.adds, [&] { return Pack{{total}}; });
  }
}

}  // namespace longtune::cuda::fused
