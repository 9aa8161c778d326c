#include "format/rotary_scaling.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "core/error.h"

namespace longtune {
namespace {

constexpr double turn = 2 * std::numbers::pi;

double factor_of(const Fields& scaling) {
  if (scaling.number("factor") < 1) scaling.reject("factor", "must be 1 or more");
  return scaling.number("factor");
}

// Slows each frequency by `factor`, fully where `amount(index)` is 1 and not at all where it is 0.
template <typename Amount>
void slow_down(Rotary& rotary, double factor, Amount amount) {
  for (size_t index = 0; index < rotary.frequencies.size(); ++index) {
    const double slowed = std::clamp(amount(index), 0.0, 1.0);
    rotary.frequencies[index] *= 1 - slowed + slowed / factor;
  }
}

// `derived` follows from the key `cause`, and applies unless there is an attention_factor.
void set_scale(Rotary& rotary, const Fields& scaling, const char* cause, double derived) {
  constexpr double largest_scale = 1e4;  // Attention's scores grow with its square.
  rotary.scale = scaling.number("attention_factor", derived);
  if (rotary.scale > 0 && rotary.scale <= largest_scale) return;
  scaling.reject(scaling.has("attention_factor") ? "attention_factor" : cause,
                 fmt::format("attention's factor must be above 0 and at most {}", largest_scale));
}

void scale_nothing(Rotary& /*rotary*/, const Fields& /*scaling*/,
                   const UnscaledRotary& /*unscaled*/) {}

void scale_linear(Rotary& rotary, const Fields& scaling, const UnscaledRotary& /*unscaled*/) {
  slow_down(rotary, factor_of(scaling), [](size_t) { return 1.0; });
}

void scale_llama3(Rotary& rotary, const Fields& scaling, const UnscaledRotary& unscaled) {
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) scaling.reject("high_freq_factor", "must be above low_freq_factor");
  slow_down(rotary, factor_of(scaling), [&](size_t index) {
    const double turns = unscaled.original_positions * rotary.frequencies[index] / turn;
    return (high - turns) / (high - low);
  });
}

void scale_yarn(Rotary& rotary, const Fields& scaling, const UnscaledRotary& unscaled) {
  const double factor = factor_of(scaling);
  if (unscaled.theta == 1) refuse("{}: yarn cannot scale a rope_theta of 1.", scaling.source());
  const auto pairs = static_cast<double>(rotary.frequencies.size());
  const auto pair_that_makes = [&](double turns) {
    return pairs * std::log(unscaled.original_positions / (turns * turn)) /
           std::log(unscaled.theta);
  };
  double first = pair_that_makes(scaling.positive("beta_fast", 32));
  double last = pair_that_makes(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = first == last ? 0.001 : last - first;
  slow_down(rotary, factor,
            [&](size_t index) { return (static_cast<double>(index) - first) / ramp; });

  const auto temperature = [&](double strength) { return 1 + 0.1 * strength * std::log(factor); };
  const bool has_ratio = scaling.is_set("mscale") && scaling.is_set("mscale_all_dim");
  set_scale(rotary, scaling, "mscale",
            has_ratio ? temperature(scaling.number("mscale")) /
                            temperature(scaling.number("mscale_all_dim"))
                      : temperature(1));
}

std::vector<double> each_slowed(std::vector<double> frequencies, const Fields& scaling,
                                const char* key) {
  constexpr double least_factor = 1e-3;
  const Json& factors = scaling.at(key);
  const auto is_factor = [](const Json& entry) {
    return entry.is_number() && entry >= least_factor;
  };
  if (!factors.is_array() || factors.size() != frequencies.size() ||
      !std::ranges::all_of(factors, is_factor)) {
    scaling.reject(key, fmt::format("must list {} numbers of at least {}, one for each pair of the "
                                    "columns that turn",
                                    frequencies.size(), least_factor));
  }
  for (size_t index = 0; index < frequencies.size(); ++index)
    frequencies[index] /= factors[index].get<double>();
  return frequencies;
}

void scale_longrope(Rotary& rotary, const Fields& scaling, const UnscaledRotary& unscaled) {
  rotary.long_frequencies = each_slowed(rotary.frequencies, scaling, "long_factor");
  rotary.frequencies = each_slowed(rotary.frequencies, scaling, "short_factor");
  rotary.original_positions = std::llround(unscaled.original_positions);
  const double factor = scaling.positive(
      "factor", static_cast<double>(unscaled.trained_positions) / unscaled.original_positions);
  set_scale(
      rotary, scaling, "factor",
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(unscaled.original_positions)));
}

// The pairs and their frequencies are those of a whole head, but the slower ones stand still.
void scale_proportional(Rotary& rotary, const Fields& scaling, const UnscaledRotary& unscaled) {
  const double share = scaling.positive(partial_rotation_key, 1);
  if (share > 1) scaling.reject(partial_rotation_key, "must be at most 1");
  if (scaling.has("factor")) scale_linear(rotary, scaling, unscaled);
  const auto turning = static_cast<int64_t>(share * static_cast<double>(unscaled.columns) / 2);
  std::fill(rotary.frequencies.begin() + turning, rotary.frequencies.end(), 0.0);
}

struct Scaling {
  std::string_view name;
  void (*apply)(Rotary&, const Fields&, const UnscaledRotary&);
  std::vector<std::string_view> keys;
};

std::string type_key(const Fields& parameters) {
  return parameters.has("rope_type") ? "rope_type" : "type";
}

const Scaling& scaling_of(const Fields& parameters, RopeTypes types) {
  static const std::array<Scaling, 6> scalings{{
      {"default", scale_nothing, {}},
      {"linear", scale_linear, {"factor"}},
      {"llama3", scale_llama3, {"factor", "low_freq_factor", "high_freq_factor"}},
      {"yarn",
       scale_yarn,
       {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale",
        "mscale_all_dim", "finetuned"}},
      {"longrope", scale_longrope, {"factor", "attention_factor", "short_factor", "long_factor"}},
      {"proportional", scale_proportional, {"factor"}},
  }};
  const std::string type = rope_type_of(parameters);
  for (const Scaling& scaling : scalings) {
    if (scaling.name == type && std::ranges::count(types, type) > 0) return scaling;
  }
  parameters.reject(type_key(parameters),
                    fmt::format("the rotary scalings supported are {} and {}",
                                fmt::join(types.first(types.size() - 1), ", "), types.back()));
}

}  // namespace

std::string rope_type_of(const Fields& parameters) {
  return parameters.text(type_key(parameters), "default");
}

int64_t turning_columns(const Fields& config, const Fields& parameters, int64_t head_dim,
                        double usual_share) {
  const Fields& rotation = parameters.has(partial_rotation_key) ? parameters : config;
  const double share = rotation.positive(partial_rotation_key, usual_share);
  const auto columns = static_cast<int64_t>(std::min(share, 1.0) * static_cast<double>(head_dim));
  if (share > 1 || columns == 0) {
    refuse("{}: {} is {}, but must turn from 1 to {} columns of a head.", rotation.source(),
           partial_rotation_key, share, head_dim);
  }
  return columns;
}

Rotary scaled_rotary(const Fields& parameters, RopeTypes types, const UnscaledRotary& unscaled) {
  const Scaling& scaling = scaling_of(parameters, types);
  Rotary rotary;
  for (int64_t column = 0; column < unscaled.columns; column += 2) {
    const double depth = static_cast<double>(column) / static_cast<double>(unscaled.columns);
    rotary.frequencies.push_back(std::pow(unscaled.theta, -depth));
  }
  scaling.apply(rotary, parameters, unscaled);
  rotary.scaled = scaling.apply != scale_nothing;
  return rotary;
}

std::vector<std::string> foreign_rope_keys(const Fields& parameters, RopeTypes types) {
  std::vector<std::string_view> known = scaling_of(parameters, types).keys;
  known.insert(known.end(),
               {"rope_type", "type", "rope_theta", original_positions_key, partial_rotation_key});
  std::vector<std::string> keys = parameters.keys();
  std::erase_if(keys, [&](const std::string& key) {
    return !parameters.has(key) || std::ranges::count(known, key) > 0;
  });
  return keys;
}

}  // namespace longtune
